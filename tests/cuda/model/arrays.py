"""CuPy's arrays, modelled on NumPy's.

They do not mix with NumPy's, and reading one on the host counts as a wait. Each call is first put
to the installed CuPy, which checks its arguments as far as it can with no card.
"""

import contextlib
from numbers import Number
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_TAKE_HOST_ARRAYS = ("array", "asarray")
# The size of their result depends on the data, so the host must wait to hear it.
_WAIT = ("argwhere", "bincount", "flatnonzero", "nonzero", "unique")
_UFUNC_OPTIONS = {"out", "dtype", "casting"}


class ndarray(NDArrayOperatorsMixin):
    __hash__ = None

    def __init__(self, values, card):
        self._values, self._card = np.asarray(values), card
        if self._values.dtype.kind not in "biufc" or not self._values.dtype.isnative:
            raise ValueError(f"Unsupported dtype {self._values.dtype}")
        self.device = SimpleNamespace(id=card.current)
        card.track(self._values)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __reduce__(self):
        raise AssertionError("a pickle of this would need CuPy to load")

    def __deepcopy__(self, memo):
        return self.copy()

    def __array_ufunc__(self, ufunc, method, *args, **options):
        assert any(
            hasattr(owner, ufunc.__name__) for owner in (self._card.cupy, self._card.special)
        )
        if method == "__call__":
            _require_operands(args, options)
        return _call(self._card, getattr(ufunc, method), args, options)

    def __array_function__(self, function, types, args, options):
        if function in (np.shape, np.ndim):
            return function(self._values)
        return _checked(self._card, function.__name__)(*args, **options)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(self._card.cupy.ndarray, name):
            raise AttributeError(name)
        value = getattr(self._values, name)
        if not callable(value):
            return _wrapped(self._card, value)

        def method(*args, **options):
            self._card.waits += name in (*_WAIT, "tolist")
            _ask_cupy(self._card, getattr(self._card.cupy.ndarray, name), (self, *args), options)
            return _call(self._card, value, args, options)

        return method

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    def __getitem__(self, key):
        self._card.waits += isinstance(key, ndarray) and key.dtype == bool
        return ndarray(self._values[_bare(key, allow_host=True)], self._card)

    def __setitem__(self, key, value):
        _require_operands([value], {})
        self._values[_bare(key, allow_host=True)] = _bare(value)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def get(self):
        self._card.waits += 1
        return self._values.copy(order="C")

    def set(self, source, stream=None):
        assert type(source) is np.ndarray
        assert (source.dtype, source.shape) == (self.dtype, self.shape)
        assert self.flags.c_contiguous
        self._values[...] = source
        self._card.copied_bytes += source.nbytes

    def item(self):
        return self.get().item()

    def __float__(self):
        return float(self.item())

    def __int__(self):
        return int(self.item())

    def __bool__(self):
        return bool(self.item())

    def __repr__(self):
        return repr(self.get())


def _bare(value, allow_host=False):
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (tuple, list):
        return type(value)(_bare(item, allow_host) for item in value)
    return value


def _require_operands(args, options):
    """What CuPy's elementwise kernels take. They check only once they have found a card."""
    if unknown := set(options) - _UFUNC_OPTIONS:
        raise TypeError(f"Wrong arguments {unknown}")
    for value in args:
        if not isinstance(value, ndarray | Number | np.generic | None):
            raise TypeError(f"Unsupported type {type(value)}")


def _ask_cupy(card, function, args, options):
    """Raises what the library raises before it asks for a card, of which it can see none."""
    cuda = card.cupy.cuda

    def real(value):
        if type(value) in (tuple, list):
            return type(value)(map(real, value))
        if not isinstance(value, ndarray):
            return value
        memory = cuda.MemoryPointer(cuda.UnownedMemory(256, value._values.nbytes, None, 0), 0)
        return card.cupy.ndarray(value.shape, value.dtype, memory, value.strides)

    with contextlib.suppress(cuda.runtime.CUDARuntimeError, ImportError):  # of a CUDA library
        function(*real(args), **{key: real(value) for key, value in options.items()})


def _wrapped(card, value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(value, card)
    return tuple(_wrapped(card, item) for item in value) if type(value) is tuple else value


def _call(card, function, args, options):
    with np.errstate(all="ignore"):
        result = function(*_bare(args), **{key: _bare(value) for key, value in options.items()})
    out = options.get("out")
    return _wrapped(card, result) if out is None else out[0] if isinstance(out, tuple) else out


def _checked(card, name):
    real, own = getattr(card.cupy, name), getattr(np, name)

    def function(*args, **options):
        card.waits += name in _WAIT
        _ask_cupy(card, real, args, options)
        if isinstance(own, np.ufunc) and name != "matmul":
            _require_operands(args, options)
        if name not in _TAKE_HOST_ARRAYS:
            return _call(card, own, args, options)
        source, *rest = args
        if not isinstance(source, ndarray):
            return ndarray(np.array(source, *rest, **options), card)
        result = own(source._values, *rest, **options)
        return source if result is source._values else ndarray(result, card)

    if isinstance(own, np.ufunc):
        function.at = lambda *args: _call(card, own.at, args, {})
    return function


def modules(card, cuda):
    """Stand-ins for `cupy` and `cupyx`."""

    def empty(shape, dtype=float):
        values = np.empty(shape, dtype)
        values.reshape(-1).view(np.uint8).fill(0xFF)  # NaN, so that a stray read shows
        return ndarray(values, card)

    def as_strided(array, shape, strides):
        return ndarray(np.lib.stride_tricks.as_strided(array._values, shape, strides), card)

    cupy, cupyx = ModuleType("cupy"), ModuleType("cupyx")
    vars(cupy).update(
        __version__=card.cupy.__version__,
        __getattr__=lambda name: _checked(card, name),
        __file__=__file__,
        ndarray=ndarray,
        cuda=cuda,
        empty=empty,
        from_dlpack=lambda tensor: ndarray(np.from_dlpack(tensor), card),
        lib=SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=as_strided)),
        get_default_memory_pool=lambda: SimpleNamespace(
            free_bytes=lambda: 0, used_bytes=lambda: card.used_bytes, get_limit=lambda: 0
        ),
    )
    cupyx.empty_pinned = lambda shape, dtype: np.empty(shape, dtype)
    return cupy, cupyx
