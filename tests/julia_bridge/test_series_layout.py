"""Parameters that are series go to Julia as columns, and their slopes come back alike."""

from types import SimpleNamespace

import numpy as np

from hvi.julia import process


def test_slopes_have_the_layout_of_their_parameters(monkeypatch):
    in_julia = SimpleNamespace(
        bind_model=lambda *_: None,
        model_pullback=lambda model, theta, x, y_bar, extra_bar: 2 * theta,  # of a sum of squares
    )
    monkeypatch.setattr(process, "_bridge", lambda: in_julia)
    monkeypatch.setattr(process, "call", lambda fn, *args: fn(*args))
    rng = np.random.default_rng(0)
    theta = {"gain": rng.normal(size=3), "k": rng.normal(size=(3, 5)), "lag": rng.normal(size=3)}
    f = process.JuliaFunction(None, "site", True, ("lag", "k"))
    slopes = f.vjp(theta, {"rain": np.ones((3, 5))}, np.ones((3, 5)))
    for name, value in theta.items():
        np.testing.assert_array_equal(slopes[name], 2 * value)
