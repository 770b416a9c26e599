"""The errors that are xpnn's own. Bad input raises `ValueError` or `TypeError`."""


class DivergenceError(ArithmeticError):
    """Training produced NaN or infinity. The network is back at its last finite snapshot."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""


class TracingError(TypeError):
    """Code with no `backward` does what a trace cannot stand for. The message has the cure."""


class ModelFileError(ValueError):
    """A file cannot be loaded as a model. The message says why."""
