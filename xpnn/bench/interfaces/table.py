"""Every case, by name."""

from xpnn.bench.interfaces import mlp_cases

CASES = {case.name: case for case in (*mlp_cases.CASES,)}
