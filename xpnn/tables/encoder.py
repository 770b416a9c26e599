"""From a table, as it comes, to a matrix of numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy import sparse

from xpnn.caller import warn
from xpnn.tables.fitting import first_schema, grown_schema
from xpnn.tables.messages import doubts
from xpnn.tables.schema import Schema, Typed

GAP = -1
"""In place of a category's code: the flag for a numeric column's gaps."""

_MOST_DENSE_CATEGORIES = 256


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """The numeric columns with their gaps filled, and then columns of zeros and ones."""

    schema: Schema
    indicators: tuple[tuple[int, int], ...] = ()
    """For each column of zeros and ones, the place of the table's column and a code, or GAP."""

    @classmethod
    def fit(
        cls, x: Any, is_chunk: bool = False, names: tuple[str, ...] | None = None
    ) -> tuple[Any, "TableEncoder"]:
        """The matrix and its encoder, from a frame, an array or a CSR matrix.

        `is_chunk` says that more rows will follow. `names` are for a matrix, which has none.
        """
        schema, typed = first_schema(x, is_chunk, names)
        return cls(schema)._extended(schema, typed)

    def grow(self, x: Any) -> tuple[Any, "TableEncoder"]:
        """As `fit`, for more rows. What first appears in them gets columns at the end."""
        return self._extended(*grown_schema(self.schema, x))

    def weighted(
        self, before: "TableEncoder | None", matrix: Any, weights: np.ndarray | None
    ) -> "TableEncoder":
        """With the categories left unseen whose only rows so far have a weight of zero.

        This encoder and `matrix` came from `fit`, or from `before.grow`.
        """
        if weights is None or not self._one_hot or weights.all():
            return self
        totals = matrix[:, len(self.schema.numeric) :].T @ (weights > 0).astype(matrix.dtype)
        categories = dict(self.schema.categories)
        for place, indices in self._one_hot.items():
            now = categories[place]
            idle = set(compress(now.spellings, totals[indices] == 0))
            if before is not None and (earlier := before.schema.categories.get(place)):
                idle -= {*earlier.spellings} - {*earlier.untrained}
            categories[place] = now.with_untrained(idle)
        if categories == self.schema.categories:
            return self
        return replace(self, schema=replace(self.schema, categories=categories))

    def transform(self, x: Any) -> Any:
        """An array of numbers that needs no change is returned as it is."""
        typed = self.schema.read(x)
        if notes := doubts(typed.unseen, typed.guessed, self._new_gaps(typed)):
            warn(notes)
        return self._matrix(typed)

    def name(self, column: int) -> str:
        """Of a column of the matrix."""
        schema = self.schema
        if column < len(schema.numeric):
            return schema.name(int(schema.numeric[column]))
        place, code = self.indicators[column - len(schema.numeric)]
        text = None if code == GAP else schema.categories[place].spellings[code]
        return schema.name(place) + (" is missing" if text is None else f"={text}")

    def names(self) -> list[str]:
        return list(map(self.name, range(len(self.schema.numeric) + len(self.indicators))))

    def describe(self) -> dict[str, Any]:
        """Plain values and arrays, from which `from_description` makes the same encoder."""
        indicators = np.array(self.indicators, np.int64).reshape(-1, 2)
        return self.schema.describe() | {"indicators": indicators}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "TableEncoder":
        schema = Schema.from_description(description)
        indicators = tuple((int(at), int(code)) for at, code in description["indicators"])
        one_hot = [(at, n) for at, c in schema.categories.items() for n in range(len(c.spellings))]
        others = sorted(
            pair for pair in indicators if pair[1] != GAP or pair[0] not in schema.slots
        )
        if others != sorted(one_hot) or len(set(indicators)) < len(indicators):
            raise ValueError("its encoder's indicators disagree with the table's columns")
        return cls(schema, indicators)

    @cached_property
    def _flags(self) -> dict[int, int]:
        """From a column of the numbers to the place of its flag among the indicators."""
        pairs = enumerate(self.indicators)
        return {self.schema.slots[place]: index for index, (place, code) in pairs if code == GAP}

    @cached_property
    def _one_hot(self) -> dict[int, np.ndarray]:
        """For each column with categories, the place of each among the indicators."""
        found: dict[int, list[int]] = {}
        for index, (place, code) in enumerate(self.indicators):
            if code != GAP:
                found.setdefault(place, []).append(index)
        return {place: np.array(indices) for place, indices in found.items()}

    def _new_gaps(self, typed: Typed) -> dict[str, int]:
        """How many each column has, that had none in training."""
        if not (slots := [slot for slot in typed.gapped.tolist() if slot not in self._flags]):
            return {}
        names = map(self.schema.name, self.schema.numeric[slots].tolist())
        return dict(zip(names, np.ravel(_gaps(typed, slots).sum(axis=0)).tolist(), strict=True))

    def _extended(self, schema: Schema, typed: Typed) -> tuple[Any, "TableEncoder"]:
        new = [
            (int(schema.numeric[slot]), GAP)
            for slot in typed.gapped.tolist()
            if slot not in self._flags and (slot not in typed.words or _gaps(typed, [slot]).any())
        ]
        for place, categories in schema.categories.items():
            known = len(self._one_hot.get(place, ()))
            new += [(place, code) for code in range(known, len(categories.spellings))]
        is_same = schema is self.schema and not new
        encoder = self if is_same else TableEncoder(schema, (*self.indicators, *new))
        return encoder._matrix(typed), encoder

    def _matrix(self, typed: Typed) -> Any:
        numbers, width = self._filled(typed), len(self.indicators)
        if not width:
            return numbers
        (height, first), dtype = numbers.shape, self.schema.dtype
        rows, columns = self._ones(typed)
        if sparse.issparse(numbers) or width - len(self._flags) > _MOST_DENSE_CATEGORIES:
            places = rows.astype(np.int32), columns.astype(np.int32)
            ones = sparse.csr_array((np.ones(len(rows), dtype), places), (height, width))
            return sparse.hstack([sparse.csr_array(numbers, dtype=dtype), ones], format="csr")
        matrix = np.zeros((height, first + width), dtype)
        matrix[:, :first] = numbers
        matrix.reshape(-1)[rows * (first + width) + (columns + first)] = 1
        return matrix

    def _filled(self, typed: Typed) -> Any:
        numbers = typed.numbers
        if not len(typed.gapped):
            return numbers
        fills = np.nan_to_num(self.schema.medians).astype(numbers.dtype)
        if not sparse.issparse(numbers):
            return np.where(np.isnan(numbers), fills, numbers)
        values = np.where(np.isnan(numbers.data), fills[numbers.indices], numbers.data)
        return sparse.csr_array((values, numbers.indices, numbers.indptr), numbers.shape)

    def _ones(self, typed: Typed) -> tuple[np.ndarray, np.ndarray]:
        """The row and the indicator of each 1."""
        rows, columns = [np.zeros(0, int)], [np.zeros(0, int)]
        if slots := [slot for slot in typed.gapped.tolist() if slot in self._flags]:
            found, which = _gaps(typed, slots).nonzero()
            rows.append(found)
            columns.append(np.array([self._flags[slot] for slot in slots])[which])
        for place, indices in self._one_hot.items():
            codes = typed.codes[place]
            rows.append((codes >= 0).nonzero()[0])
            columns.append(indices[codes[rows[-1]]])
        return np.concatenate(rows), np.concatenate(columns)


def _gaps(typed: Typed, slots: list[int]) -> Any:
    """For each row, whether it has a gap in each of these columns of the numbers."""
    numbers = typed.numbers[:, slots]
    if sparse.issparse(numbers):
        parts = np.isnan(numbers.data), numbers.indices, numbers.indptr
        return sparse.csr_array(parts, numbers.shape)
    gaps = np.isnan(numbers)
    for index, slot in enumerate(slots):
        if slot in typed.words:
            gaps[:, index] &= ~typed.words[slot]
    return gaps
