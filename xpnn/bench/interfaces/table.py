"""Every case, by name."""

from xpnn.bench.interfaces import classical_cases, mlp_cases, serving_cases

CASES = {
    case.name: case for case in (*mlp_cases.CASES, *classical_cases.CASES, *serving_cases.CASES)
}
