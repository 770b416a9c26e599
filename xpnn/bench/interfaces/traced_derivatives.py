"""Three ways to u, u_t, u_x and u_xx at rows of (t, x), none of which runs u more than it must.

`transforms` is `jax` or `torch.func`, which spell `grad` and `jvp` alike.
"""

from typing import Any

from xpnn.bench.interfaces.traced_models import Function


def _slopes(transforms: Any, u: Function, points: Any) -> Any:
    return transforms.grad(lambda at: ((value := u(at)).sum(), value), has_aux=True)(points)


def _backwards(transforms: Any, axes: Any, u: Function, points: Any) -> Any:
    def total_slope(at: Any) -> Any:
        slopes, value = _slopes(transforms, u, at)
        return slopes[:, 1].sum(), (slopes, value)

    curves, (slopes, value) = transforms.grad(total_slope, has_aux=True)(points)
    return value, slopes[:, 0], slopes[:, 1], curves[:, 1]


def _forwards(transforms: Any, axes: Any, u: Function, points: Any) -> Any:
    along_t, along_x = ((points * 0 + axis,) for axis in axes)
    (value, u_x), (_, u_xx) = transforms.jvp(
        lambda at: transforms.jvp(u, (at,), along_x), (points,), along_x
    )
    return value, transforms.jvp(u, (points,), along_t)[1], u_x, u_xx


def _mixed(transforms: Any, axes: Any, u: Function, points: Any) -> Any:
    (slopes, value), (curves, _) = transforms.jvp(
        lambda at: _slopes(transforms, u, at), (points,), (points * 0 + axes[1],)
    )
    return value, slopes[:, 0], slopes[:, 1], curves[:, 1]


def ways(name: str) -> dict[str, Function]:
    """Those worth trying for this model. `axes` is the library's 2 x 2 identity matrix."""
    others = {"forward mode": _forwards, "forward over reverse": _mixed} if name == "pinn" else {}
    return {"reverse mode": _backwards} | others
