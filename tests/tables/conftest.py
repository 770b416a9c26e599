import warnings

import pytest
from sklearn.exceptions import ConvergenceWarning


@pytest.fixture(autouse=True)
def no_warning_goes_unnoticed():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


@pytest.fixture(scope="session")
def pd(optional):
    return optional("pandas")


@pytest.fixture(scope="session")
def pl(optional):
    return optional("polars")


@pytest.fixture(scope="session")
def pa(optional):
    return optional("pyarrow")


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def library(request, optional):
    return optional(request.param)
