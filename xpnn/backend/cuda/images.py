"""Stages for convolution and pooling. A convolution's patches are copied out, as matrix rows."""

from xpnn.backend.cuda.copies import copy
from xpnn.backend.cuda.products import product
from xpnn.backend.cuda.stages import Access, Reach, Stage, Task, Tuning, any_cut, matrix, pointer
from xpnn.backend.depthwise import Depthwise, DepthwiseGradient
from xpnn.backend.operations import Operation
from xpnn.backend.spatial import FoldMatmul, PatchMatmul, Pool, Reframe, Unpool
from xpnn.backend.tensor import Tensor
from xpnn.backend.views import Window
from xpnn_kernels.cuda.kernel import Argument, Fixed


def patch_product(
    op: PatchMatmul, tuning: Tuning, unfolded: dict[Tensor, Tensor]
) -> list[Task | Operation]:
    """`unfolded` holds the copies made so far: the weights' gradient uses the forward pass's."""
    if (rows := unfolded.get(op.a.transpose(3, 4, 5, 0, 1, 2))) is not None:
        return product(rows.T, op.b, op.bias, op.out, tuning)
    patches = Tensor.temporary(op.a.shape, op.a.dtype)
    rows = unfolded[op.a] = patches.reshape(-1, op.depth)
    return [copy(op.a, patches, tuning), *product(rows, op.b, op.bias, op.out, tuning)]


def fold_product(op: FoldMatmul, tuning: Tuning) -> list[Task | Operation]:
    patches = Tensor.temporary((op.a.shape[0], op.b.shape[1]), op.out.dtype)
    fold = _stage("windows.fold", op.window, op.out, (), [patches], op.out, tuning)
    return [*product(op.a, op.b, None, patches, tuning), fold]


def pool(op: Pool, tuning: Tuning) -> Stage:
    options = (Fixed(op.takes_max),)
    return _stage("windows.pool", op.window, op.images, options, [op.images], op.out, tuning)


def unpool(op: Unpool, tuning: Tuning) -> Stage:
    name = "windows.unpool_max" if op.pool.takes_max else "windows.unpool_mean"
    return _stage(name, op.pool.window, op.out, (), list(op.reads), op.out, tuning)


def depthwise(op: Depthwise, tuning: Tuning) -> Stage:
    name, images = ("transposed", op.out) if op.is_transposed else ("convolve", op.source)
    weights = op.kernels.reshape(-1, op.out.shape[3]), op.bias
    options = tuple(map(matrix, weights))
    stage = _stage(f"depthwise.{name}", op.window, images, options, [op.source], op.out, tuning)
    stage.accesses += [Access(one, Reach.ALL) for one in weights]
    return stage


def depthwise_gradient(op: DepthwiseGradient, tuning: Tuning) -> Stage:
    return _stage("depthwise.gradient", op.window, op.images, (), list(op.reads), op.out, tuning)


def reframe(op: Reframe, tuning: Tuning) -> Stage:
    images, out = op.images, op.out.reshape(op.out.shape[0], -1)
    accesses = [*(Access(one, Reach.ROWS) for one in op.reads), Access(out, Reach.WINDOW, True)]
    arguments = (
        *(images.shape[1:], images.strides[1:], op.out.shape[2]),
        (pointer(images), images.strides[0], Fixed(1)),
        *map(matrix, (op.down, op.across, out)),
    )
    return Stage(accesses, "reframe.reframe", out.shape, arguments, any_cut(out.shape, tuning))


def _stage(
    routine: str,
    window: Window,
    images: Tensor,
    options: tuple[Argument, ...],
    inputs: list[Tensor],
    out: Tensor,
    tuning: Tuning,
) -> Stage:
    """`images` are those that the window slides over."""
    count, *lengths, channels = images.shape
    dilation = (Fixed(1) if gap == 1 else gap for gap in window.dilation)  # spares a division
    settings = window.size, window.stride, window.padding, dilation
    slides = zip(lengths, window.places(*lengths), *settings, strict=True)
    *inputs, out = (one.reshape(count, -1) for one in (*inputs, out))
    accesses = [*(Access(one, Reach.ROWS) for one in inputs), Access(out, Reach.WINDOW, True)]
    arguments = *slides, channels, *options, *map(matrix, (*inputs, out))
    shape = count, out.shape[1]
    return Stage(accesses, routine, shape, arguments, any_cut(shape, tuning))
