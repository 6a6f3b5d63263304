"""Labelled arrays."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hvi

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
DAYS = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]")


@pytest.fixture(params=[np.asarray, jax.device_put], ids=["numpy", "jax"])
def array(request):
    coords = {"site": ["x", "y", "z"], "obs": DAYS}
    extra = {"depth": (("site", "obs"), VALUES[1])}
    return hvi.LabelledArray(request.param(VALUES), ("draw", "site", "obs"), coords, extra)


@pytest.mark.parametrize(
    "how, asked",
    [
        ("sel", {"site": "y"}),
        ("sel", {"site": ["z", "x"], "obs": DAYS[[3, 0]]}),
        ("sel", {"obs": "2020-01-02", "draw": 1}),
        ("isel", {"draw": -1, "obs": [2, 0]}),
        ("isel", {"site": np.array([True, False, True]), "obs": slice(1, 3)}),
        ("isel", {"draw": 0, "site": np.int64(1), "obs": 2}),
    ],
)
def test_selection_agrees_with_xarray(array, how, asked):
    found, expected = getattr(array, how)(**asked), getattr(array.to_xarray(), how)(**asked)
    assert found.dims == expected.dims and isinstance(
        found.data, jax.Array | np.ndarray | np.generic
    )
    assert_array_equal(found, expected)
    for name, labels in found.to_xarray().coords.items():
        assert_array_equal(labels, expected.coords[name])


def test_what_is_not_there_is_refused(array):
    with pytest.raises(KeyError, match=r"no 'w'. It has 'x', 'y', 'z'"):
        array.sel(site="w")
    with pytest.raises(KeyError, match="has no"):
        array.sel(obs=np.datetime64("2020-01-02T12"))
    with pytest.raises(KeyError, match="no axis 'par'"):
        array.isel(par=0)
    with pytest.raises(KeyError, match="more than once"):
        array.isel(site=[0, 0]).sel(site="x")
    for position in (3, "x"):
        with pytest.raises(IndexError, match="positions among the 3"):
            array.isel(site=position)
    with pytest.raises(TypeError, match="use isel"):
        array.sel(site=slice("x", "y"))
    with pytest.raises(ValueError, match="length 2 but 1 labels"):
        hvi.LabelledArray(np.zeros(2), ["site"], {"site": ["x"]})


def test_float32_labels_are_found():
    assert (
        float(hvi.LabelledArray(np.arange(2), ["t"], {"t": np.float32([0, 0.1])}).sel(t=0.1)) == 1
    )


def test_it_is_a_pytree_with_reductions(array):
    found = jax.jit(lambda a: a.mean().sel(site="y"))(array)
    assert_array_equal(found, VALUES.mean(axis=0)[1])
    assert_array_equal(found.coords["obs"], DAYS)
    assert_array_equal(array.std(), np.full((3, 4), 6))


def test_moving_keeps_labels_and_the_repr_moves_nothing(array):
    moved = hvi.apply_preserve_axes(hvi.cpu_device(1), {"y": array})["y"]
    with jax.transfer_guard("disallow_explicit"):
        assert repr(moved).startswith("<LabelledArray (draw: 2, site: 3, obs: 4) float32 on cpu:1>")
    back = hvi.to_cpu(moved)
    assert back.data.devices() == {jax.devices("cpu")[0]}
    assert back.to_xarray().identical(array.to_xarray())
    with pytest.raises(ValueError, match="changed the shape"):
        hvi.apply_preserve_axes(np.ravel, array)


def test_to_cpu_does_not_round_host_arrays():
    assert hvi.to_cpu({"a": np.array([1 + 1e-12])})["a"][0] > 1
