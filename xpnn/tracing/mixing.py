"""Telling whether a row of a traced output depends on the rest of its batch."""

from xpnn.tracing.tape import Node, Tape

ROWS = 59
"""A prime that few layers have for a size, so that the batch's axis shows in any shape."""


def mixes_rows(tape: Tape, output: Node) -> bool:
    """Of a tape of `ROWS` rows. It errs towards yes."""
    varies = tape.downstream(node for node in tape.nodes if node.op == "input")
    waiting, seen = [output], {output}
    while waiting:
        node = waiting.pop()
        args, size = node.args, node.size
        if node in varies and node.op != "call" and (size % ROWS or not size % ROWS**2):
            return True  # rows have been summed, left out or paired
        if node in tape.constants and not size % ROWS:
            rows = tape.constants[node].reshape(ROWS, -1)
            if (rows != rows[0]).any():
                return True
        if node.op == "take" and args[1] in varies:
            if args[0] in varies and args[0].shape[0] == ROWS:
                return True
            args = args[:1]  # its index counts the rows, to pick from each one's own
        waiting += set(args) - seen
        seen.update(args)
    return False
