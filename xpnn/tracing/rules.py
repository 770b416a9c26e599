"""The table of derivatives. Each primitive's rule stands beside it, in traced operations."""

from collections.abc import Callable
from typing import Any

Rule = Callable[..., Any]
"""rule(error, output, *args) gives the gradient of each argument, or None where there is none.

A gradient may have the output's shape where the argument was broadcast to that.
"""

RULES: dict[str, Rule] = {}


def derivative(op: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES[op] = rule
        return rule

    return register


def setting(traced: Any) -> Any:
    return traced.node.setting
