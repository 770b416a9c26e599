"""The errors that are xpnn's own. Bad input raises `ValueError` or `TypeError`."""


class DivergenceError(ArithmeticError):
    """Training produced NaN or infinity. The network is as it was before that epoch."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""
