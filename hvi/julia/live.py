"""Fitting and predicting with HVI.jl itself, from hvi's problems to hvi's results."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from threading import Event

import jax
import numpy as np
import optax

from hvi._data.batch import without_gaps
from hvi._data.site_data import SiteData
from hvi._devices.memory import host_memory
from hvi._devices.movers import GDevs, Mover, identity
from hvi._devices.placement import Place, places_of, require_room
from hvi._devices.threads import deferred_interrupt
from hvi._errors import require_count, warn
from hvi._fit.callbacks import FitState
from hvi._fit.solvers import HybridPointSolver, HybridPosteriorSolver, Solver
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._model.splitting import split_network
from hvi._objective.clusters import Clusters, cluster_numbers, shares_of
from hvi._predict.outputs import Results, labelled
from hvi._predict.selection import NEW, select
from hvi._problem.defaults import settled, settled_if_unsolved
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, FitInfo, Prediction, runnable
from hvi._types import Array, Indices, Key
from hvi.julia.exchange import Record
from hvi.julia.problems import JuliaModel, julia_model, julia_problem, received, restricted, stack
from hvi.julia.records import build_network, data_record, posterior_values, problem_record
from hvi.julia.runtime import JuliaValue, call, definition, evaluate

Callback = Callable[[FitState], object]
_DEFAULT_RATE = 0.02  # that of HVI.jl's tutorial
_TO_PREDICT = ("g", "transforms")
_FIT = """
(prob, alg, report; kwargs...) ->
    HVIBridge.fit(prob, alg, (args...) -> pyconvert(Bool, report(args...)); kwargs...)
"""


def _seed(key: Key) -> int:
    high, low = seed_of(key).tolist()
    return (high << 32 | low) % 2**63


def _device(mover: Mover, place: Place) -> str:
    """Julia code for the mover that stands for `mover`."""
    if len(place.devices) > 1:
        raise ValueError("HVI.jl runs on one device, not a mesh. Use hvi.solve for a mesh.")
    if mover is identity:
        return "identity"
    if (device := place.devices[0]).platform == "cpu":
        return "MLDataDevices.cpu_device()"
    return f"MLDataDevices.gpu_device({device.local_hardware_id + 1}; force=true)"


def _named(gdevs: GDevs | str | None) -> GDevs:
    """Only a GPU that is named is used, since Julia needs further packages for one."""
    places_of(gdevs)  # refuses anything else
    return gdevs if isinstance(gdevs, GDevs) else GDevs()


def julia_devices(gdevs: GDevs | str | None) -> dict[str, str]:
    """Julia code for the devices of stage "M" and stage "P"."""
    gdevs = _named(gdevs)
    places = places_of(gdevs)
    return {"M": _device(gdevs.gdev_M, places.M), "P": _device(gdevs.gdev_P, places.P)}


def _movers(devices: dict[str, str]) -> JuliaValue:
    stack("MLDataDevices")
    return definition("({M}, {P})".format(**devices))


def adam_rate(alg: optax.GradientTransformation) -> float | None:
    """The learning rate if `alg` is `optax.adam(rate)`. Optax keeps no settings, so it is tried."""
    start = np.zeros(3, np.float32)
    gradients = np.array([[1, -1e3, 1e-7], [-0.3, 1e-2, 3e-7], [0, 5, -1e-7]] * 3, np.float32)

    def updates(optimiser: optax.GradientTransformation) -> np.ndarray:
        def step(state: optax.OptState, gradient: Array) -> tuple[optax.OptState, optax.Updates]:
            return optimiser.update(gradient, state, start + 1)[::-1]

        return np.asarray(jax.lax.scan(step, optimiser.init(start), gradients)[1])

    if len({jax.tree.structure(one.init(start)) for one in (alg, optax.adam(1.0))}) > 1:
        return None
    steps, unit = updates(alg), updates(optax.adam(1.0))
    rate = float(f"{steps[0, 0] / unit[0, 0]:.6g}")
    return rate if rate > 0 and np.allclose(steps, rate * unit, rtol=2e-5, atol=0) else None


def _optimiser_code(solver: Solver, alg: str | None) -> str:
    if not isinstance(solver, HybridPointSolver | HybridPosteriorSolver):
        raise TypeError(f"solver must be one of hvi's two solvers, got {solver!r}.")
    if alg is not None:
        return alg
    rate = _DEFAULT_RATE if solver.alg is None else adam_rate(solver.alg)
    if rate is None:
        raise ValueError(
            "Of Optax's optimisers, only a plain optax.adam(rate) carries over to Julia. For "
            'another, give its Julia code, such as alg="AdamW(0.01)".'
        )
    return f"Adam({rate!r})"


def _with_values(prob: HybridProblem, values: Record, point: bool) -> HybridProblem:
    """`prob` with what Julia fitted."""
    model, state = prob.model, prob.state
    weights = split_network(build_network(values["network"]), 0, 0, 0, model.dtype).weights
    q = posterior_values(values, model.pars)
    q = state.q | {k: q[k].astype(model.dtype) for k in (["mu_P"] if point else q)}
    stage = "point" if point else "posterior"
    return prob.with_values(
        weights, dataclasses.replace(state, q=q, rows=values["rows"], stage=stage)
    )


class _Reporter:
    """Keeps the losses, and runs the user's callback. No exception passes through Julia."""

    def __init__(
        self, callback: Callback | None, prob: HybridProblem, point: bool, interrupted: Event
    ) -> None:
        self._callback, self._interrupted = callback, interrupted
        self._rebuild = lambda values: _with_values(prob, values, point)
        self.per_epoch = prob.n_site // prob.batch_size
        self._every = require_count("callback.every", getattr(callback, "every", self.per_epoch))
        self.losses: list[float] = []
        self.reason, self.first_step_ended = "epochs", np.nan
        self.error: BaseException | None = None

    def __call__(self, loss: float, values: JuliaValue) -> bool:
        self.losses.append(loss)
        step = len(self.losses)
        if step == 1:
            self.first_step_ended = time.perf_counter()
        try:
            if self._interrupted.is_set():
                self.reason = "interrupted"
            elif not np.isfinite(loss):
                self.reason = "non_finite"
            elif self._callback is not None and step % self._every == 0:
                now = received(call(values))
                state = FitState(step, step // self.per_epoch, loss, lambda: self._rebuild(now))
                self.reason = "callback" if self._callback(state) else self.reason
        except BaseException as error:
            self.reason, self.error = "callback", error
            del values  # the traceback would keep this Julia object for the collector
        return self.reason != "epochs"


@own_settings()
def solve(
    prob: Fit | HybridProblem,
    solver: Solver,
    *,
    key: Key,
    epochs: int,
    gdevs: GDevs | str | None = None,
    callback: Callback | None = None,
    f: JuliaModel | None = None,
    alg: str | None = None,
    drop: Sequence[str] = (),
    engine: str = "Lux",
    clusters: Clusters = None,
    cluster_rep: float = 1,
    **parts: str | JuliaValue,
) -> Fit:
    """Fit a problem with HVI.jl's `solve`, and so with its loss.

    Args:
        prob: The problem, or a fit. Its network must be an `hvi.MLP`.
        solver: Its `n_MC` and `omit_priors` are used, and its `alg` if that is a plain
            `optax.adam(rate)`. None stands for a rate of 0.02.
        key: An int seed or a JAX key, for Julia's own generator.
        epochs: Passes over the sites. HVI.jl does not shuffle, and skips a last partial batch.
        gdevs: Where the network and the process model run, as MLDataDevices' devices.
            "auto" is the CPU here.
        callback: As in `hvi.solve`.
        f: As in `to_julia`.
        alg: Julia code for the optimiser, such as "AdamW(0.01)", in place of the solver's.
        drop: As in `to_julia`. The fitted problem lacks what Julia could not hold.
        engine: As in `to_julia`.
        clusters: As in `hvi.solve`. It needs HVI.jl's dev branch.
        cluster_rep: Likewise. HVI.jl's point solver has none.
        parts: As in `to_julia`, apart from `g`.

    Returns:
        An ordinary fit, with `losses` (step,).
    """
    began, seed, devices = time.perf_counter(), _seed(key), julia_devices(gdevs)
    if places_of(_named(gdevs)).P.platform != "cpu":
        warn(
            "With the process model on a GPU, HVI.jl leaves out the priors, ignores the key and "
            "works in float32. Keep gdev_P on the CPU, or use hvi.solve."
        )
    code, point = _optimiser_code(solver, alg), isinstance(solver, HybridPointSolver)
    require_count("epochs", epochs)
    prob = settled(runnable(prob), site_effects=False)
    f, sites = julia_model(f or prob.f), prob.require_data()
    prob = restricted(prob, drop, ("penalties",) * ("penalty" in parts))
    shares = shares_of(prob.model, sites, clusters, cluster_rep)
    if shares is not None and np.ptp(shares) and not point and len(prob.model.pars.M) > 1:
        warn(
            "Where clusters differ in size, HVI.jl's entropy weights a site by the clusters of "
            "other sites, so the fitted variances are off. hvi.solve weights each by its own."
        )
    record, data = problem_record(prob, data=False), prob.require_data().load()
    if record["network"] is None or "g" in parts:
        raise ValueError("Julia's weights can come back only to an hvi.MLP. Use one for g.")
    # As in hvi's own fits, gaps in the drivers are filled: a NaN would spoil the gradient.
    filled = {name: without_gaps(a, ~np.isnan(a)) for name, a in data.xP.items()}
    record["train_data"] = data_record(data.replace(xP=filled))
    theirs = julia_problem(record, f, engine, parts, optional=())
    optimiser = evaluate(f"using OptimizationOptimisers; {code}")
    options = {
        "epochs": int(epochs),
        "seed": seed,
        "n_MC": None if isinstance(solver, HybridPointSolver) else int(solver.n_MC),
        "omit_priors": bool(solver.omit_priors),
        "gdevs": _movers(devices),
        "clusters": None if shares is None else cluster_numbers(sites, clusters) + 1,
        "cluster_rep": float(cluster_rep),
    }
    with deferred_interrupt() as pressed:
        report = _Reporter(callback, prob, point, pressed)
        values = received(call(definition(_FIT), theirs, optimiser, report, **options))
    steps, ended = len(report.losses), time.perf_counter()
    if report.error is not None:
        raise report.error
    if report.reason == "non_finite":
        raise FloatingPointError(
            f"HVI.jl's loss is {report.losses[-1]} at step {steps}. Lower the learning rate, or "
            "fit with hvi.solve, which skips such steps and names the sites at fault."
        )
    info = FitInfo(
        reason=report.reason,
        converged=False,
        steps=steps,
        skipped_steps=0,
        epochs=steps // report.per_epoch,
        devices=devices,
        compile_seconds=report.first_step_ended - began,
        run_seconds=ended - report.first_step_ended,
        message="Fitted by HVI.jl, which does not test for convergence.",
    )
    return Fit(_with_values(prob, values, point), np.array(report.losses), info)


@own_settings()
def predict_hvi(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    n_sample_pred: int = 200,
    gdevs: GDevs | str | None = None,
    f: JuliaModel | None = None,
    drop: Sequence[str] = (),
    engine: str = "Lux",
    **parts: str | JuliaValue,
) -> Prediction:
    """Predict with HVI.jl's `predict_hvi`.

    Args:
        key: An int seed or a JAX key, for Julia's own generator.
        prob: A fit, or a fitted problem.
        data: The sites to predict. None means the fitted sites.
        sites: Whether the sites in `data` are "new", or "fitted" ones, matched by id.
        i_sites: Positions, a mask or a slice, to predict only some of those sites.
        n_sample_pred: The number of draws.
        gdevs: Where the network and the process model run, as MLDataDevices' devices.
            "auto" is the CPU here.
        f: As in `to_julia`.
        drop: As in `to_julia`.
        engine: As in `to_julia`.
        parts: As in `to_julia`.

    Returns:
        `theta_P` (draw, par), `theta_M` (draw, site, par), `y` (draw, site, obs), and HVI.jl's
        entropy, which leaves the correlations out. On its dev branch, also the model's `extra`.
    """
    prob = settled_if_unsolved(runnable(prob), site_effects=False)
    f = julia_model(f or prob.f)
    prob = restricted(prob, drop, ("penalties", "likelihood_weight"))  # they play no part here
    selection, devices = select(prob, data, sites, i_sites), julia_devices(gdevs)
    n_draw, seed = require_count("n_sample_pred", n_sample_pred), _seed(key)
    chunk = selection.chunk(0, len(selection))
    n_value = sum(a[0].size for a in chunk.data.xP.values()) + 4 * len(prob.model.pars.M)
    require_room(
        f"Predicting {len(selection):,} sites with {n_draw:,} draws in Julia",
        np.dtype(prob.model.dtype).itemsize * n_value * len(selection) * n_draw,
        host_memory(),
        "Ask for fewer draws or sites (n_sample_pred, i_sites).",
    )
    record = problem_record(prob, data=False)
    record["lacks"] = [entry for entry in record["lacks"] if entry["argument"] in _TO_PREDICT]
    record["train_data"] = data_record(chunk.data.replace(y_o=None, obs_labels=None))
    if record["approximation"]["kind"] == "mean_var_sep":
        own = prob.state.rows["log_var"]
        median = np.tile(np.median(own, axis=0), (len(selection), 1))
        record["rows"] = {"log_var": median if selection.fitted is None else own[selection.fitted]}
    theirs = julia_problem(record, f, engine, parts)
    draws = call(stack().predict, theirs, n_sample_pred=n_draw, seed=seed, gdevs=_movers(devices))
    theta_P, theta_M, y, extra, entropy = places_of(_named(gdevs)).P.put(
        [np.array(a, prob.model.dtype).T for a in draws]
    )
    streams = prob.schema.streams
    y = {streams[0]: y} if streams and len(streams) == 1 else y
    return labelled(selection, Results(theta_P, theta_M, (y, extra) if extra.size else y), entropy)
