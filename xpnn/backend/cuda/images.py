"""Stages for convolution and pooling. A convolution's patches are copied out, as matrix rows."""

from xpnn.backend.cuda.copies import copy
from xpnn.backend.cuda.products import product
from xpnn.backend.cuda.stages import Access, Reach, Stage, Task, Tuning, any_cut, matrix
from xpnn.backend.operations import Operation
from xpnn.backend.spatial import FoldMatmul, PatchMatmul, Pool, Unpool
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
    fold = _stage("fold", op.window, op.out, (), [patches], op.out, tuning)
    return [*product(op.a, op.b, None, patches, tuning), fold]


def pool(op: Pool, tuning: Tuning) -> Stage:
    return _stage("pool", op.window, op.images, (Fixed(op.takes_max),), [op.images], op.out, tuning)


def unpool(op: Unpool, tuning: Tuning) -> Stage:
    name = "unpool_max" if op.pool.takes_max else "unpool_mean"
    return _stage(name, op.pool.window, op.out, (), list(op.reads), op.out, tuning)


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
    slides = zip(lengths, window.places(*lengths), *window, strict=True)
    *inputs, out = (one.reshape(count, -1) for one in (*inputs, out))
    accesses = [*(Access(one, Reach.ROWS) for one in inputs), Access(out, Reach.WINDOW, True)]
    arguments = *slides, channels, *options, *map(matrix, (*inputs, out))
    shape = count, out.shape[1]
    return Stage(accesses, f"windows.{routine}", shape, arguments, any_cut(shape, tuning))
