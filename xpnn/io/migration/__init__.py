"""From what earlier releases stored to what this one does. All such code is in this package."""
