"""Multiplying a small table before its rows are looked up, not after.

A batch of text repeats each of a few dozen characters many times. A look-up is a product with a
one-hot matrix, so the products beside it can be regrouped to work on each character once.
"""

from dataclasses import replace

from xpnn.backend.operations import Lookup, Matmul, Operation, ScatterAdd
from xpnn.backend.tensor import Tensor

_LEAST_REPEATS = 4


def regroup_lookups(operations: list[Operation]) -> list[Operation]:
    """What this leaves unread is still in the list."""
    for lookup in [op for op in operations if isinstance(op, Lookup)]:
        if lookup.out.shape[0] >= _LEAST_REPEATS * lookup.table.shape[0]:
            regrouping = _Regrouping(lookup)
            operations = [new for op in operations for new in regrouping.instead_of(op)]
    return operations


class _Regrouping:
    def __init__(self, lookup: Lookup) -> None:
        self._table, self._tokens, self._rows = lookup.table, lookup.tokens, lookup.out
        self._sums: dict[Tensor, Tensor] = {}
        """For an error with a row a token, its sum for each row of the table."""
        self._from_errors: dict[Tensor, Matmul] = {}

    def _like_table(self, matrix: Tensor) -> Tensor:
        return Tensor.temporary((self._table.shape[0], matrix.shape[1]), matrix.dtype)

    def instead_of(self, op: Operation) -> list[Operation]:
        if isinstance(op, ScatterAdd) and op.tokens == self._tokens:
            product = self._from_errors.get(op.rows)
            if product and op.out.shape[0] == self._table.shape[0]:  # two tables may share tokens
                return [replace(product, a=self._sums[product.a], out=op.out)]
        elif isinstance(op, Matmul):
            if op.a == self._rows:
                results = self._like_table(op.out)
                looked_up = Lookup(results, self._tokens, op.out)
                return [replace(op, a=self._table, out=results), looked_up]
            if op.a == self._rows.T:
                sums = self._sums[op.b] = self._like_table(op.b)
                return [ScatterAdd(op.b, self._tokens, sums), replace(op, a=self._table.T, b=sums)]
            if op.a in self._sums and op.bias is None:
                self._from_errors[op.out] = op
            elif op.sums_rows and op.b in self._sums:
                ones = op.a[:, : self._table.shape[0]]
                return [replace(op, a=ones, b=self._sums[op.b])]
        return [op]
