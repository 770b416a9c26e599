"""A test that takes `gpu` runs on the simulated card, and with `pytest -m gpu` on a real one."""

import pytest

from tests.cuda.model import simulated_card
from xpnn.backend.cuda import cards


@pytest.fixture
def card(optional):
    """The simulated one, for tests that look at what it was asked to do."""
    optional("cupy"), optional("numba_cuda"), optional("greenlet")
    with simulated_card() as card:
        yield card


@pytest.fixture
def real_gpu():
    if (fault := cards.fault(0)) is not None:
        pytest.fail(f"`pytest -m gpu` needs a GPU: {fault}", pytrace=False)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """`cupy`, or its model."""
    request.getfixturevalue("card" if request.param == "simulated" else "real_gpu")
    import cupy

    return cupy
