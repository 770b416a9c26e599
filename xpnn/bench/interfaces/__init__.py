"""Whole calls through the interfaces that users hold, timed beside a peer's.

To add cases, write a module with a list of `Case`s and name it in `table.py`.
"""
