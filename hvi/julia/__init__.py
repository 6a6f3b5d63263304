"""Interoperability with HybridVariationalInference.jl (HVI.jl).

`load_jld2`, `read_weights`, `save_exchange` and `load_exchange` need no Julia. The rest start
it, through juliacall, when they are first called.
"""

from hvi.julia.arrays import from_component_array, to_component_array
from hvi.julia.jld2_problem import load_jld2, read_weights
from hvi.julia.live import predict_hvi, solve
from hvi.julia.problems import from_julia, to_julia
from hvi.julia.process import host_model
from hvi.julia.records import load_exchange, save_exchange
from hvi.julia.runtime import JuliaError, evaluate

__all__ = [
    "JuliaError",
    "evaluate",
    "from_component_array",
    "from_julia",
    "host_model",
    "load_exchange",
    "load_jld2",
    "predict_hvi",
    "read_weights",
    "save_exchange",
    "solve",
    "to_component_array",
    "to_julia",
]
