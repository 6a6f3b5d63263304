"Between records of the exchange format and HVI.jl's `HybridProblem`."
module HVIBridgeProblemsExt

using Bijectors: Bijectors, Stacked
using CommonSolve: solve
using ComponentArrays: ComponentArray, ComponentVector, getaxes, getdata
using Distributions
using HVIBridge: HVIBridge, Record, default_warn, named_list, named_tuple, names_of, turned
using HybridVariationalInference: HybridVariationalInference as HVI
using MLUtils: DataLoader
using Random: Xoshiro

include("branches.jl")
include("parameters.jl")
include("networks.jl")
include("approximations.jl")
include("to_problem.jl")
include("from_problem.jl")
include("running.jl")

end
