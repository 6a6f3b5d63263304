"What is left out where HVI.jl cannot hold it, and what changes then."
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
    likelihood_weight = "the likelihood weight. Without it, predictions are the same, but a " *
        "further fit counts each observation in full",
    cor_blocks = "the borders of correlation blocks, which HVI.jl misindexes or cannot express. " *
        "They become one block with zeros in between. Predictions are the same, but a further " *
        "fit estimates those zeros too",
)

const GROUPS = ("P", "M")
"The log variance of a parameter that has none. HVI.jl's entropy needs a finite one."
const NO_VARIANCE = -40

default_warn(message) = @warn message

const FOR_ARGUMENT = Dict(
    "penalty" => :penalties, "weight_penalty" => :penalties, "likelihood_weight" => :likelihood_weight
)
droppable(lack) = get(FOR_ARGUMENT, lack["argument"], nothing)

"HVI.jl holds one block of several parameters in a group, and those must be neighbours."
function blocks_fit(record, group)
    blocks = correlated_blocks(record, names_of(record["theta_$group"]))
    return length(blocks) < 2 && all(block -> block == first(block):last(block), blocks)
end

"The keys of `DROPPABLE` that `record` uses, apart from those in `keep`."
function excess(record; keep=())
    kind = record["approximation"]["kind"]
    used = Symbol[name for (name, is_used) in (
        :coupling => !iszero(get(record["posterior"], "coupling", 0)),
        :site_effects => kind == "site_effects",
        :variance_scaling => kind == "mean_scaling",
        :cor_blocks => !all(group -> blocks_fit(record, group), GROUPS),
    ) if is_used]
    return setdiff(union(used, filter(!isnothing, droppable.(record["lacks"]))), Symbol.(keep))
end

"Give each group one block, from its first correlated parameter to its last."
function join_blocks!(record)
    joined = Any[]
    for group in GROUPS
        names, ρ = names_of(record["theta_$group"]), record["posterior"]["rho_$group"]
        blocks = correlated_blocks(record, names)
        isempty(blocks) && continue
        span = UnitRange(extrema(reduce(vcat, blocks))...)
        value = Dict(zip(mapreduce(pairs_in, vcat, blocks), ρ))
        record["posterior"]["rho_$group"] = [get(value, at, zero(eltype(ρ))) for at in pairs_in(span)]
        push!(joined, Any[names[span]...])
    end
    record["cor_blocks"] = joined
    return record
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
    q, names = record["posterior"], names_of(record["theta_M"])
    q["log_var_omega"][names .∉ Ref(get(record["approximation"], "effects", names))] .= NO_VARIANCE
    q["rho_M"] = pop!(q, "rho_omega")
    delete!(record, "spread")
    delete!(record, "draws")
    filter!(lack -> lack["argument"] != "approx", record["lacks"])
    return constant_variances!(record, pop!(q, "log_var_omega"))
end

function drop_variance_scaling!(record)
    haskey(record, "train_data") || throw(ArgumentError(
        "Dropping the variance scaling needs the training data. Attach them in Python first."))
    haskey(record, "network") || throw(ArgumentError(
        "Dropping the variance scaling needs the network. In Python, use an hvi.MLP for g."))
    n = length(record["theta_M"])
    extra = network_outputs(record)[(n + 1):end, :]
    record["scaling"]["kind"] in ("normal", "range") && (extra = @. log(extra / (1 - extra)))
    shift = [sum(extra[block, :]) / size(extra, 2) for block in factor_of(record)]
    layer = last(record["network"])
    layer["weight"] = layer["weight"][1:n, :]
    haskey(layer, "bias") && (layer["bias"] = layer["bias"][1:n])
    log_var = record["posterior"]["log_var_M"]
    return constant_variances!(record, oftype(log_var, log_var + shift))
end

"`drop` as a vector of symbols."
function drop_names(drop)
    names = drop isa Union{Symbol,AbstractString} ? [Symbol(drop)] : Symbol.(collect(drop))
    issubset(names, keys(DROPPABLE)) ||
        throw(ArgumentError("drop can name only $(join(keys(DROPPABLE), ", "))."))
    return names
end

"""
    restrict(record; keep = (), drop = (), warn) -> Dict{String,Any}

The record of a problem that either branch of HybridVariationalInference.jl can hold. For each
thing that is left out, `warn` is given a message that says what changes. `keep` names what the
branch in use does hold, such as `:variance_scaling`, and `drop` overrides that.
"""
function restrict(record::AbstractDict; keep=(), drop=(), warn=default_warn)
    used = excess(record; keep=setdiff(Symbol.(keep), drop_names(drop)))
    found = Record(k => endswith(k, "_data") ? v : deepcopy(v) for (k, v) in record)
    delete!(found["posterior"], "coupling")
    filter!(lack -> droppable(lack) ∉ used, found["lacks"])
    :likelihood_weight in used && delete!(found, "likelihood_weights")
    :site_effects in used && drop_site_effects!(found)
    :variance_scaling in used && drop_variance_scaling!(found)
    :cor_blocks in used && join_blocks!(found)
    for what in [pop!(found, "left_out", Any[]); [DROPPABLE[name] for name in used]]
        warn("Dropped $what.")
    end
    return found
end
