"""
    load_problem(path; f, form = :site, kwargs...) -> HybridProblem

Rebuild a problem of HybridVariationalInference.jl from a file of `hvi.julia.save_exchange`.

- `f`: the process model, as a function or a ready `AbstractPBMApplicator`.
- `form`: how the function is called: `:site`, `:population` or `:population_global`, as by
  `PBMSiteApplicator`, `PBMPopulationApplicator` and `PBMPopulationGlobalApplicator`.
  It may return `y` or `(y, extra)`, on either branch of HVI.jl.
- `penalty`: a penalty computer, on HVI.jl's dev branch.
- `drop`: what to leave out even if HVI.jl can hold it. What it cannot hold is left out in any
  case, with a warning; see [`restrict`](@ref).
- `engine`: `:Lux` or `:SimpleChains`. That package must be loaded.
- `py`, `priors`, `transforms`: what the file could not hold. The last two are dictionaries by
  `Symbol`, and need only the parameters concerned. Only a further fit needs the first two.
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
            isequal(ours["y_o"], eltype(ours["y_o"]).(first(observations(theirs)))) ||
            throw(ArgumentError("The problem's $part are not those of like. Leave like out."))
        for key in ("site_ids", "covariates", "categories", "obs_labels", "date_origins", "impute")
            ours[key] = get(theirs, key, nothing)
        end
        streams = stream_names(theirs)
        length(streams) > 1 && delete!(ours, "obs_labels")
        length(streams) == 1 && for key in ("y_o", "y_unc")
            ours[key] = named_list([only(streams) => ours[key]])
        end
    end
    return record
end

stream_names(data) = get(data, "y_o", nothing) isa Vector{Any} ? names_of(data["y_o"]) : String[]

"`y_o` and `y_unc` as HVI.jl has them: two matrices, with any streams one below the other."
function observations(data)
    of_stream(values, name) = values
    of_stream(streams::Vector{Any}, name) = streams[findfirst(==(name), names_of(streams))]["value"]
    parts = map(isempty(stream_names(data)) ? [""] : stream_names(data)) do name
        y_o, y_unc = of_stream(data["y_o"], name), of_stream(get(data, "y_unc", 0), name)
        y_unc isa Vector{Any} && throw(ArgumentError(
            "HVI.jl has one matrix y_unc, and this problem has several. Keep one in Python."))
        map(a -> reshape(a, :, size(y_o)[end]), (y_o, broadcast((_, u) -> u, y_o, y_unc)))
    end
    return mapreduce(first, vcat, parts), mapreduce(last, vcat, parts)
end

# The extensions give these their methods.
function to_problem end
function from_problem end
function held end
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
