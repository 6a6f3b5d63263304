import pytest


@pytest.fixture(autouse=True)
def _in_float64(x64):
    pass
