"""The public names and their parameters, as plain data."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path

import hvi

SIGNATURES = Path(__file__).with_name("signatures.json")
# Methods without an underscore that serve hvi or JAX, and that the manual does not give.
INTERNAL = {
    *("prepare", "require_data", "tree_flatten", "tree_unflatten"),
    *("n_extra", "neg_log_omega_prior", "population", "site_gaussian"),
    *("start_rows", "start_shared"),
}


def shown(value):
    if inspect.isfunction(value):
        return value.__name__
    return repr(dict(value) if isinstance(value, Mapping) else value)


def parameters(function):
    """Each as "name", "name=default", or with "*" before it if it is keyword-only."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name, "/" * (p.kind is p.POSITIONAL_ONLY))
        + p.name
        + ("" if p.default is p.empty else f"={shown(p.default)}")
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]


def members(kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hvi")]
    for name in sorted({*fields, *(name for base in ours for name in vars(base))}):
        if not name.startswith("_"):
            member = None if name in fields else getattr(kind, name)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            yield name, parameters(member) if is_method else None


def public_api():
    """The parameters of each public function, class and method; None for any other name."""
    double_mm = hvi.examples.double_mm
    example = "NOISE_SD S1 S2 SCENARIOS TYPICAL Synthetic model population_model problem synthetic"
    modules = [(m, m.__all__) for m in (hvi, hvi.julia, hvi.examples)]
    found = {f"hvi.extend.{name}": None for name in hvi.extend.__all__}
    for module, names in [*modules, (double_mm, example.split())]:
        for name in names:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_warning = isinstance(value, type) and issubclass(value, Warning)
            found[path] = parameters(value) if callable(value) and not is_warning else None
            if isinstance(value, type):
                found |= {f"{path}.{k}": given for k, given in members(value)}
    return found
