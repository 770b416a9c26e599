"""The settings of a window that slides over images, as users give them."""

from typing import Any, TypeAlias

from xpnn.backend.views import Value, Window
from xpnn.checks import named, whole_number

Pair: TypeAlias = int | tuple[int, int]
"""One number for both directions, or (down, across)."""

PADDINGS = ("valid", "same")


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} must be a number or a pair (down, across), not {value!r}")
    return whole_number(name, both[0], least), whole_number(name, both[1], least)


def brief(setting: Any) -> Any:
    """An equal pair as one number."""
    return setting[0] if isinstance(setting, tuple) and setting[0] == setting[1] else setting


def padding_name(name: str, known: tuple[str, ...] = PADDINGS) -> str:
    return named("padding", name, {one: one for one in known})


def checked_padding(padding: Pair | str) -> tuple[int, int] | str:
    return padding_name(padding) if isinstance(padding, str) else pair("padding", padding, 0)


def with_padding(window: Window, padding: tuple[int, int] | str, sides: tuple[int, int]) -> Window:
    """`sides` are the images' height and width, on which "same" depends if there is a stride."""
    if not isinstance(padding, str):
        return window._replace(padding=padding)
    if padding == "valid":
        return window
    if padding == "causal":
        down, across = (span - 1 for span in window.span)
        return window._replace(padding=(down, across), surplus=(-down, -across))
    down, across = (
        max(span - 1 - (side - 1) % stride, 0)
        for side, span, stride in zip(sides, window.span, window.stride, strict=True)
    )
    return window._replace(padding=(down // 2, across // 2), surplus=(down % 2, across % 2))


def require_room(window: Window, images: Value) -> None:
    """The images have channels last."""
    if min(window.places(*images.shape[1:3])) < 1:
        dilated = f" dilated to {window.span}" if window.span != window.size else ""
        padding = f" with a padding of {window.padding}" if any(window.padding) else ""
        raise ValueError(
            f"the kernel, {window.size}{dilated}, is larger than the image, "
            f"{images.shape[1:3]}{padding}"
        )
