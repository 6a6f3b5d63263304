"""Between hvi's `HybridProblem` and HVI.jl's, within one process."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hvi._errors import require_choice, warn
from hvi._jax.settings import own_settings
from hvi._model.process import HostModel
from hvi._problem.problem import HybridProblem, ProcessModel
from hvi._problem.results import Fit
from hvi.julia.exchange import Record, decode, encode
from hvi.julia.process import JuliaFunction, host_model
from hvi.julia.records import as_problem, build_problem, problem_record
from hvi.julia.runtime import JuliaValue, bridge, call, definition, evaluate

JuliaModel: TypeAlias = HostModel | str | JuliaValue  # from `host_model`, or what that takes
_NOTING = """
(args...; kwargs...) -> begin
    notes = String[]
    warn(note) = push!(notes, note)
    record(content) = HVIBridge.decode(Vector{{UInt8}}(content))
    {}, notes
end
"""
_TO_PROBLEM = "HVIBridge.to_problem(record(only(args)); warn, kwargs...)"
_FROM_PROBLEM = "HVIBridge.encode(HVIBridge.from_problem(only(args); warn, kwargs...))"
_RESTRICT = "HVIBridge.encode(HVIBridge.restrict(record(only(args)); warn, kwargs...))"
_LIMITS = """
(content, drop, keep) -> let record = HVIBridge.decode(Vector{UInt8}(content))
    kept = Symbol[Symbol.(keep)...; setdiff(HVIBridge.held(record), HVIBridge.drop_names(drop))]
    Tuple(String.(kept)), !isempty(HVIBridge.excess(record; keep=kept))
end
"""
_JULIA_PARTS = ("py", "g", "priors", "transforms", "penalty")


def stack(*more: str) -> JuliaValue:
    """HVIBridge, with HVI.jl loaded."""
    definition('get!(ENV, "MLDATADEVICES_SILENCE_WARN_NO_GPU", "1")')
    return bridge("HybridVariationalInference", *more)


def received(content: JuliaValue) -> Record:
    """The record in a Julia vector of bytes."""
    return decode(np.array(content).tobytes(), "What Julia sent")


def _sent(record: Record) -> np.ndarray:
    return np.frombuffer(encode(record), np.uint8)


def _names(drop: Sequence[str]) -> tuple[str, ...]:
    return (drop,) if isinstance(drop, str) else tuple(drop)


def _noting(code: str, argument: JuliaValue, **options: object) -> JuliaValue:
    """Run `code`, and turn its notes into warnings."""
    result, notes = call(definition(_NOTING.format(code)), argument, **options)
    for note in notes:
        warn(str(note))
    return result


def julia_model(f: JuliaModel) -> HostModel:
    """`f` if it is from `host_model`, or the site model that Julia code or a function gives."""
    if isinstance(f, str) or type(f).__module__.startswith("juliacall"):
        f = host_model(f)
    if not (isinstance(f, HostModel) and isinstance(f.f, JuliaFunction)):
        raise TypeError(
            "HVI.jl needs the process model in Julia, and this one is in Python. Pass "
            "f=hvi.julia.host_model(code), or make that the problem's f."
        )
    return f


def julia_problem(
    record: Record, f: JuliaModel, engine: str, parts: Mapping[str, JuliaValue], **options: object
) -> JuliaValue:
    """HVI.jl's problem for a record. `parts` holds Julia values, or Julia code for them."""
    require_choice("engine", engine, ("Lux", "SimpleChains"))
    for name in parts:
        require_choice("A part for Julia", name, _JULIA_PARTS)
    model: Any = julia_model(f).f
    stack(engine)
    evaluated = {k: evaluate(v) if isinstance(v, str) else v for k, v in parts.items()}
    options |= {"f": model.function, "form": model.form, "engine": engine}
    return _noting(_TO_PROBLEM, _sent(record), **options, **evaluated)


def restricted(prob: HybridProblem, drop: Sequence[str], keep: tuple[str, ...]) -> HybridProblem:
    """The problem that Julia gets: without what it cannot hold, unless `keep` names that."""
    if prob.model.inner_networks or prob.model.pars.both.arrays:
        raise ValueError(
            "HVI.jl would run another process model, since it has no array parameters, networks= "
            "or time_varying=. Use hvi's own solve and predict_hvi, or export the rest with "
            "hvi.julia.to_julia."
        )
    stack()
    outline = problem_record(prob, data=False)
    content = _sent(outline)
    kept, has_excess = call(definition(_LIMITS), content, _names(drop), keep)
    if not (has_excess or outline["left_out"]):
        return prob
    if outline["approximation"]["kind"] == "mean_scaling":  # dropping it needs the sites
        content = _sent(problem_record(prob))
    record = received(_noting(_RESTRICT, content, keep=kept))
    record |= {"train_data": prob.train_data, "test_data": prob.test_data}  # with their groups
    needed = {entry["argument"]: getattr(prob, entry["argument"]) for entry in record["lacks"]}
    return build_problem(record, "The problem", prob.f, needed)


@own_settings()
def to_julia(
    prob: Fit | HybridProblem,
    *,
    f: JuliaModel | None = None,
    drop: Sequence[str] = (),
    engine: str = "Lux",
    **parts: str | JuliaValue,
) -> JuliaValue:
    """Copy a problem to Julia. What HVI.jl cannot hold is left out, with a warning.

    Args:
        prob: The problem, or a fit.
        f: The process model from `host_model`, or Julia code for a model of one site. The
            default is the problem's own, which must then be in Julia.
        drop: What to leave out even if HVI.jl can hold it: "variance_scaling". The names of
            what it never holds, such as "coupling", are accepted too.
        engine: "Lux" or "SimpleChains".
        parts: `py`, `g`, `priors`, `transforms` or `penalty`, as Julia values or code, where
            the problem's own cannot be carried over. They are as for `HVIBridge.load_problem`.

    Returns:
        HVI.jl's `HybridProblem`, as a juliacall object.
    """
    prob = as_problem(prob)
    return julia_problem(problem_record(prob), f or prob.f, engine, parts, drop=_names(drop))


@own_settings()
def from_julia(
    prob: JuliaValue, *, f: ProcessModel, drivers: JuliaValue = None, **parts: object
) -> HybridProblem:
    """Copy a problem from the Julia that runs in this process.

    Args:
        prob: HVI.jl's `HybridProblem`.
        f: The process model, as for `hvi.HybridProblem`.
        drivers: A Julia ComponentVector shaped like one column of `xP`, where the problem does
            not name those rows.
        parts: As in `load_jld2`.

    Returns:
        hvi's problem, with Julia's data and fitted values.
    """
    stack()
    content = _noting(_FROM_PROBLEM, prob, drivers=drivers)
    return build_problem(received(content), "The Julia problem", f, parts)
