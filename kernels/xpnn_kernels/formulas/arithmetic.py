"""The plain operations that join the others."""

from xpnn_kernels.formulas import Values


def copy(x: Values) -> Values:
    return x


def add(x: Values, y: Values) -> Values:
    return x + y


def multiply(x: Values, y: Values) -> Values:
    return x * y
