import pytest

pytest.register_assert_rewrite("placement_checks")


@pytest.fixture(autouse=True)
def _in_float64(x64):
    pass
