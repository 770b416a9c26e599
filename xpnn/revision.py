"""A mark that changes whenever any built-in layer is reconfigured or gets new arrays.

While it is unchanged, a network knows at a glance that its recorded steps still hold.
"""

current = object()


def advance() -> None:
    global current
    current = object()
