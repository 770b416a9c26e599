"""Cutting a trace's elementwise work into as few formulas as it can be.

A group of nodes stays open, and takes in each later node that reads it, until something else needs
one of its values. Then it becomes one pass over its operands.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any

from xpnn.backend.arrays import Shape
from xpnn.tracing.elementwise import ELEMENTWISE, IDENTITIES
from xpnn.tracing.reductions import ROW_REDUCTIONS
from xpnn.tracing.tape import Node
from xpnn_kernels.cpu.records import MAX_OPERANDS
from xpnn_kernels.formulas import Formula

# A longer formula takes long to compile, and each reduction is a pass that repeats what it needs.
_MOST_NODES, _MOST_REDUCTIONS, _MOST_RECOMPUTED = 48, 4, 4


def simplified(nodes: Sequence[Node], roots: Iterable[Node]) -> tuple[dict[Node, Node], list[Node]]:
    """What stands for each node once identities are gone, and those that the roots need, in order.

    Nodes that differed only by an identity become one, as the passes of a nested gradient do.
    """
    standing: dict[Node, Node] = {}
    known: dict[Any, Node] = {}
    for node in nodes:
        args = tuple(standing[arg] for arg in node.args)
        if node.op in IDENTITIES:
            standing[node] = args[0]
        else:
            twin = node if args == node.args else replace(node, args=args)
            standing[node] = known.setdefault((node.op, args, node.setting, node.shape), twin)
    needed = {standing[root] for root in roots}
    for node in reversed(known.values()):
        if node in needed:
            needed.update(node.args)
    return standing, [node for node in known.values() if node in needed]


def is_fusible(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in ROW_REDUCTIONS


class Group:
    """Nodes of one shape, with any sums along their rows and what follows from those alone."""

    def __init__(self, shape: Shape, members: Iterable[Node]) -> None:
        self.shape = shape
        self.members = dict.fromkeys(sorted(members, key=lambda node: node.number))
        args = (arg for node in self.members for arg in node.args)
        outside = (arg for arg in args if arg not in self.members and arg.op != "literal")
        self.operands = list(dict.fromkeys(outside))
        self.reductions = sum(node.op in ROW_REDUCTIONS for node in self.members)

    def formula(self, operands: Sequence[Node], outputs: Sequence[Node]) -> Formula:
        """It takes the operands in this order."""
        places = {node: place for place, node in enumerate([*operands, *self.members])}
        steps = tuple(
            (node.op, *(places[a] if a in places else str(a.setting) for a in node.args))
            for node in self.members
        )
        return _formula(steps, tuple(places[node] for node in outputs))


@cache
def _formula(steps: tuple[tuple[Any, ...], ...], outputs: tuple[int, ...]) -> Formula:
    """Each step is a primitive with its arguments: the places of earlier values, or numbers."""

    def fused(*operands: Any) -> Any:
        values = list(operands)
        for op, *places in steps:
            args = [values[place] if type(place) is int else float(place) for place in places]
            if op in ROW_REDUCTIONS:
                values.append(ROW_REDUCTIONS[op](*args, axis=-1, keepdims=True))
            else:
                values.append(ELEMENTWISE[op].formula(*args))
        return itemgetter(*outputs)(values)

    return fused


class Fuser:
    def __init__(
        self, nodes: list[Node], roots: set[Node], emit: Callable[[Group, list[Node]], None]
    ) -> None:
        """`emit` is given each finished group, with the members whose values must be stored."""
        self._emit, self._roots = emit, roots
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for arg in node.args:
                self._readers[arg].append(node)
        self._open: dict[Node, Group] = {}
        self._recipes: dict[Node, list[Node]] = {}
        """For a value that was not stored, the nodes that compute it again."""
        self._closed: set[Node] = set()

    def add(self, node: Node) -> None:
        shape = node.args[0].shape if node.op in ROW_REDUCTIONS else node.shape
        groups = [self._open[arg] for arg in node.args if arg in self._open]
        if not any(group.shape == shape for group in groups):
            # A value for each row, such as 1 / sqrt(variance), joins the sum that it comes from.
            shape = next((g.shape for g in groups if (*g.shape[:-1], 1) == shape), shape)
        for arg in node.args:
            if arg in self._open and self._open[arg].shape != shape:
                self.store(arg)
        if not self._fits(group := self._joined(node, shape)):
            for arg in node.args:
                if arg in self._open:
                    self.store(arg)
            shape = node.args[0].shape if node.op in ROW_REDUCTIONS else node.shape
            group = self._joined(node, shape)
        self._open.update((member, group) for member in group.members if member not in self._closed)

    def _joined(self, node: Node, shape: Shape) -> Group:
        members = {node}
        for arg in node.args:
            members.update(self._open[arg].members if arg in self._open else ())
            members.update(self._recipes.get(arg, ()))
        return Group(shape, members)

    def _wanted(self, group: Group) -> list[Node]:
        """The members that something outside the group reads."""
        return [
            node
            for node in group.members
            if node not in self._closed
            and (node in self._roots or any(r not in group.members for r in self._readers[node]))
        ]

    def _fits(self, group: Group) -> bool:
        return (
            len(group.operands) + len(self._wanted(group)) <= MAX_OPERANDS
            and len(group.members) <= _MOST_NODES
            and group.reductions <= _MOST_REDUCTIONS
        )

    def store(self, node: Node) -> None:
        """See that its value is in memory, if it is a member of an open group."""
        if (group := self._open.get(node)) is None:
            return
        wanted, recipes = self._wanted(group), {}
        stored = [member for member in wanted if member is node]
        for member in wanted:
            if member is not node:
                recipe = self._recipe(member, group, stored)
                recipes.update({member: recipe} if recipe else {})
                stored += [] if recipe else [member]
        for member in group.members:
            self._open.pop(member, None)
        self._closed.update(group.members)
        self._recipes |= recipes
        self._emit(group, sorted(stored, key=lambda member: member.number))

    def _recipe(self, node: Node, group: Group, stored: list[Node]) -> list[Node] | None:
        """If a few cheap steps give it from one array that is in memory anyway, those steps."""
        readers = [reader for reader in self._readers[node] if reader not in group.members]
        if node in self._roots or any(
            reader.op not in ELEMENTWISE or reader.shape != group.shape for reader in readers
        ):
            return None
        steps, leaves = [node], set()
        for step in steps:  # which grows
            is_cheap = step.op in ELEMENTWISE and ELEMENTWISE[step.op].is_cheap
            if not is_cheap or step.shape != group.shape or len(steps) > _MOST_RECOMPUTED:
                return None
            for arg in step.args:
                if arg in group.members and arg not in stored:
                    steps += [arg] * (arg not in steps)
                elif arg.op != "literal":
                    leaves.add(arg)
        is_light = len(leaves) <= 3 and sum(leaf.shape == group.shape for leaf in leaves) <= 1
        return steps if is_light else None
