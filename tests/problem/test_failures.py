"""An error of the process model names its site, and loses no more than its step."""

import equinox as eqx
import numpy as np
import pytest
from support import toys

import hvi

DATA = toys.sites()


def deep(*sites):
    return DATA.replace(xP=DATA.xP | {"depth": np.where(np.isin(np.arange(12), sites), -1.0, 1)})


def checked(theta, x):
    return eqx.error_if(toys.line(theta, x), x["depth"] < 0, "negative depth")


class Diverged(ArithmeticError):
    pass


def checked_on_host(theta, x):
    if (x["depth"] < 0).any():
        raise Diverged("negative depth")
    return toys.lines(theta, x)


@pytest.mark.parametrize(
    ("f", "kind"), [(checked, Exception), (hvi.HostModel(checked_on_host), Diverged)]
)
def test_the_failing_site_is_named(f, kind):
    prob = toys.problem(f=f, train_data=deep(7))
    message = r"(?s)fails at the site\(s\) 's0-7'; at the first, with c=.*negative depth"
    for call in (
        lambda: toys.solve(prob),
        lambda: hvi.predict_hvi(0, prob, n_sample_pred=3),
        lambda: hvi.elbo_components(0, prob),
    ):
        with pytest.raises(kind) as caught:
            call()
        assert caught.match(message) and "s0-7" in str(caught.value)
    with pytest.raises(kind, match=r"'s0-4', 's0-5', 's0-9' and others"):
        hvi.predict_hvi(0, prob, deep(4, 5, 9, 11), n_sample_pred=3)


def test_a_site_that_fails_when_the_problem_is_built_is_named():
    with pytest.raises(Diverged, match=r"site\(s\) 's0-1';"):
        toys.problem(f=hvi.HostModel(checked_on_host), train_data=deep(1))


def test_a_failure_in_the_middle_of_a_compiled_run_keeps_the_steps_before(tmp_path):
    def bounded(theta, x):
        return eqx.error_if(toys.line(theta, x), (x["depth"] < 0) & (theta["c"] > 0.7), "too large")

    prob, path = toys.problem(f=bounded, train_data=deep(3)), tmp_path / "fit.ckpt"
    with pytest.raises(Exception, match=r"(?s)'s0-3'; at the first, with c=0\.7.*too large"):
        toys.solve(prob, epochs=400, checkpoint=path)
    losses = np.load(path)["losses.0"]
    unbounded = toys.solve(toys.problem(), epochs=400)
    assert len(losses) > 3
    toys.assert_close(losses, unbounded.losses[: len(losses)], rtol=1e-3)
