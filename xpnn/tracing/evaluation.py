"""Working out traced values at once, for `grad` on plain arrays."""

import numpy as np

from xpnn.backend.arena import allocate
from xpnn.backend.arrays import Array
from xpnn.backend.devices import array_module
from xpnn.backend.fusion import drop_unused
from xpnn.backend.plan import ReferenceSegment
from xpnn.backend.recorder import Recorder
from xpnn.tracing.lowering import Lowering
from xpnn.tracing.tape import Node, Tape


def evaluate(tape: Tape, inputs: dict[Node, Array], root: Node, seed: int | None = None) -> Array:
    """By the operations' reference forms, so nothing is compiled."""
    xp = array_module(tape.device)
    ops, out = Recorder(xp, tape.dtype, training=False), xp.empty(root.shape or (1,), tape.dtype)
    lowering = Lowering(ops, tape, [root])
    for node, array in inputs.items():
        lowering.bind(node, ops.constant(array))
    ops.copy(lowering.contiguous(root, out.shape), ops.view(out))
    random = np.random.default_rng(seed)
    for table in ops.key_tables:
        table[...] = random.integers(2**32)
    ops.upload(1)
    operations = drop_unused(ops.operations)
    allocate(operations, lambda size: xp.zeros(size, np.uint8))
    ReferenceSegment(operations).run(1, 0)
    for check in lowering.checks:
        check.require(1)
    return out.reshape(root.shape)
