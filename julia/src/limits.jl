"What can be given up so that HVI.jl holds a problem, and what changes then."
const DROPPABLE = (
    coupling = "the coupling B. Without it, site parameters no longer move with the globals, " *
        "so their spread and that of predictions change",
    site_effects = "site effects. Without them, every site is drawn from N(g(x), Omega) as a " *
        "new one is, its own fitted mean and spread and the network's uncertainty are lost, " *
        "and a further fit uses the site priors",
    variance_scaling = "MeanScalingHVIApproximation. Without it, all sites share the mean " *
        "log variance of the training sites",
    penalties = "penalties. Without them, predictions are the same, but a further fit " *
        "minimises another loss",
)

default_warn(message) = @warn message

is_penalty(lack) = lack["argument"] in ("penalty", "weight_penalty")

"The keys of `DROPPABLE` that `record` uses."
function excess(record)
    kind = record["approximation"]["kind"]
    return Symbol[name for (name, used) in (
        :coupling => !iszero(get(record["posterior"], "coupling", 0)),
        :site_effects => kind == "site_effects",
        :variance_scaling => kind == "mean_scaling",
        :penalties => any(is_penalty, record["lacks"]),
    ) if used]
end

function check_blocks(record, names)
    blocks = filter(block -> length(block) > 1, blocks_of(record, names))
    listed = join(("(" * join(names[block], ", ") * ")" for block in blocks), " and ")
    length(blocks) > 1 && throw(ArgumentError(
        "HVI.jl misindexes every correlation block after the first, so it cannot hold $listed. " *
        "Join them in cor_blocks, or keep only one."))
    any(block -> block != first(block):last(block), blocks) && throw(ArgumentError(
        "HVI.jl's correlation blocks are runs of neighbours, and $listed is not one. " *
        "Reorder the parameters."))
    return nothing
end

"Make the approximation HVI.jl's mean one, with the same variances at all sites."
function constant_variances!(record, log_var)
    n = length(log_var)
    record["approximation"] = Record("kind" => "mean")
    record["rows"] = Record()
    merge!(record["posterior"], Record(
        "log_var_M" => log_var, "slope_M" => zero(log_var),
        "slope_origin" => zeros(n), "slope_unit" => ones(n),
    ))
    return record
end

function drop_site_effects!(record)
    haskey(record["approximation"], "effects") && throw(ArgumentError(
        "HVI.jl gives every site parameter a variance. Fit without `effects=` first."))
    q = record["posterior"]
    q["rho_M"] = pop!(q, "rho_omega")
    delete!(record, "spread")
    delete!(record, "draws")
    filter!(lack -> lack["argument"] != "approx", record["lacks"])
    return constant_variances!(record, pop!(q, "log_var_omega"))
end

function drop_variance_scaling!(record)
    haskey(record, "train_data") || throw(ArgumentError(
        "Dropping the variance scaling needs the training data. Attach them in Python first."))
    names = names_of(record["theta_M"])
    n, blocks = length(names), get(record["approximation"], "blocks", Any[names])
    blocks = vcat(blocks, Any[[name] for name in names if !any(b -> name in b, blocks)])
    extra = network_outputs(record)[(n + 1):end, :]
    record["scaling"]["kind"] in ("normal", "range") && (extra = @. log(extra / (1 - extra)))
    shift = [sum(extra[findfirst(b -> name in b, blocks), :]) / size(extra, 2) for name in names]
    layer = last(record["network"])
    layer["weight"] = layer["weight"][1:n, :]
    haskey(layer, "bias") && (layer["bias"] = layer["bias"][1:n])
    log_var = record["posterior"]["log_var_M"]
    return constant_variances!(record, oftype(log_var, log_var + shift))
end

"""
    restrict(record; drop = (), warn) -> Dict{String,Any}

The record of a problem that HybridVariationalInference.jl can hold. What it cannot hold is an
error, unless `drop` names it: `:coupling`, `:site_effects`, `:variance_scaling` or `:penalties`.
Then it is left out, and `warn` is given a message that says what changes.
"""
function restrict(record::AbstractDict; drop=(), warn=default_warn)
    allowed = drop isa Union{Symbol,AbstractString} ? [Symbol(drop)] : Symbol.(collect(drop))
    issubset(allowed, keys(DROPPABLE)) ||
        throw(ArgumentError("drop can name only $(join(keys(DROPPABLE), ", "))."))
    foreach(group -> check_blocks(record, names_of(record[group])), ("theta_P", "theta_M"))
    used = excess(record)
    issubset(used, allowed) || throw(ArgumentError(
        join("HVI.jl cannot hold $(DROPPABLE[name]). " for name in setdiff(used, allowed)) *
        "To go on regardless, pass drop = $(String.(used))."))
    found = Record(k => endswith(k, "_data") ? v : deepcopy(v) for (k, v) in record)
    delete!(found["posterior"], "coupling")
    filter!(!is_penalty, found["lacks"])
    :site_effects in used && drop_site_effects!(found)
    :variance_scaling in used && drop_variance_scaling!(found)
    foreach(name -> warn("Dropped $(DROPPABLE[name])."), used)
    return found
end
