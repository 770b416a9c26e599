"""Races xpnn against other libraries on the same training runs: `python -m xpnn.bench`."""
