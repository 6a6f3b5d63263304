"""
Moves problems and fits between the Python package hvi and HybridVariationalInference.jl.

[`read_exchange`](@ref) and [`write_exchange`](@ref) need only the standard library.
[`load_problem`](@ref) and [`save_problem`](@ref) work once HybridVariationalInference is loaded.
"""
module HVIBridge

using TOML: TOML

export read_exchange, write_exchange, network_outputs, restrict, load_problem, save_problem

"The content of an exchange file. Arrays have Python's axes reversed, so sites come last."
const Record = Dict{String,Any}

include("format.jl")
include("network.jl")
include("layout.jl")
include("limits.jl")
include("interface.jl")

end
