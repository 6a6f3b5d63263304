"""
    load_problem(path; f, form = :site, kwargs...) -> HybridProblem

Rebuild a problem of HybridVariationalInference.jl from a file of `hvi.julia.save_exchange`.

- `f`: the process model, as a function or a ready `AbstractPBMApplicator`.
- `form`: how the function is called: `:site`, `:population` or `:population_global`, as by
  `PBMSiteApplicator`, `PBMPopulationApplicator` and `PBMPopulationGlobalApplicator`.
- `drop`: what may be left out; see [`restrict`](@ref).
- `engine`: `:Lux` or `:SimpleChains`. That package must be loaded.
- `py`, `priors`, `transforms`: what the file could not hold. The last two are dictionaries by
  `Symbol`, and need only the parameters concerned.
- `g`: for a network other than `hvi.MLP`, what `construct_ChainsApplicator` returns, with the
  weights filled in. The scaling and the covariates' standardisation are put around it.
"""
load_problem(path::AbstractString; kwargs...) = to_problem(read_exchange(path); kwargs...)

"""
    save_problem(path, prob; like = nothing)

Write a `HybridProblem` for `hvi.julia.load_exchange`. `like` is the path of the file that the
problem was loaded from. It restores what HVI.jl has no place for: site ids, names of
covariates and labels of observations.
"""
function save_problem(path::AbstractString, prob; like=nothing, kwargs...)
    record = from_problem(prob; kwargs...)
    like === nothing || copy_labels!(record, read_exchange(like))
    return write_exchange(path, record)
end

function copy_labels!(record, original)
    for part in ("train_data", "test_data")
        ours, theirs = get(record, part, nothing), get(original, part, nothing)
        (ours === nothing || theirs === nothing) && continue
        xM = covariates(ours)
        isequal(xM, eltype(xM).(covariates(theirs))) &&
            isequal(ours["y_o"], eltype(ours["y_o"]).(only_stream(theirs["y_o"]))) ||
            throw(ArgumentError("The problem's $part are not those of like. Leave like out."))
        for key in ("site_ids", "covariates", "categories", "obs_labels", "date_origins", "impute")
            ours[key] = get(theirs, key, nothing)
        end
        theirs["y_o"] isa AbstractVector && for key in ("y_o", "y_unc")
            ours[key] = named_list([only(theirs["y_o"])["name"] => ours[key]])
        end
    end
    return record
end

"HVI.jl has one matrix of observations."
only_stream(values) = values
function only_stream(streams::Vector{Any})
    length(streams) == 1 || throw(ArgumentError(
        "HVI.jl has one matrix of observations, and this problem has the streams " *
        "$(join(names_of(streams), ", ")). Join them into one array y_o."))
    return only(streams)["value"]
end

# The extensions give these their methods.
function to_problem end
function from_problem end
function dense_applicator end
function fit end
function predict end
function bind_model end
function model_values end
function model_pullback end
function component_array end
function axis_labels end

function __init__()
    Base.Experimental.register_error_hint(MethodError) do io, cause, types, _
        called = cause.f === Core.kwcall ? cause.args[2] : cause.f
        if called in (to_problem, from_problem) && isempty(methods(called))
            print(io, "\nRun `using HybridVariationalInference` first.")
        end
    end
end
