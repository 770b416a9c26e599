"""From what users hold to checked matrices that a step can gather its rows from."""
