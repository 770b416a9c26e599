"""Every case, by name."""

from xpnn.bench.interfaces import (
    attention_cases,
    classical_cases,
    dqn_cases,
    image_cases,
    input_cases,
    mlp_cases,
    network_cases,
    rewritten_cases,
    sequence_cases,
    serving_cases,
    size_cases,
    traced_cases,
)

_FAMILIES = (
    *(mlp_cases, classical_cases, serving_cases, network_cases, input_cases),
    *(traced_cases, dqn_cases, rewritten_cases, size_cases, image_cases),
    sequence_cases,
    attention_cases,
)

CASES = {case.name: case for family in _FAMILIES for case in family.CASES}
