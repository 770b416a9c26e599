"""The kernels' own tests, again, on the narrower vectors of other processors."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import run_python
from xpnn_kernels.cpu.target import host

pytestmark = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="these are x86 processors"
)

VECTOR_BYTES = {"haswell": 32, "generic": 16}
NAMES = "products skipping gather formulas elementary moves windows winograd stacks_and_sums"
FILES = [f"tests/kernels/test_{name}.py" for name in NAMES.split()]
SCRIPT = """
    import pytest
    from xpnn_kernels.cpu.target import host

    assert host().vector_bytes == {width}
    # GELU's test runs erfc.
    raise SystemExit(pytest.main([*{files}, "-q", "-p", "no:cacheprovider", "-k", "not erfc"]))
"""


@pytest.fixture(scope="module")
def runs():
    """Started together, since each spends its time compiling on one core."""
    with ThreadPoolExecutor() as pool:
        yield {
            name: pool.submit(
                run_python,
                SCRIPT.format(width=width, files=FILES),
                NUMBA_CPU_NAME=name,
                NUMBA_CPU_FEATURES="",
            )
            for name, width in VECTOR_BYTES.items()
            if width <= host().vector_bytes
        }


@pytest.mark.parametrize("name", VECTOR_BYTES)
def test_kernels_on_narrower_vectors(runs, name):
    if name not in runs:
        pytest.skip(f"this processor cannot run code for {name}")
    assert " passed" in runs[name].result().stdout
