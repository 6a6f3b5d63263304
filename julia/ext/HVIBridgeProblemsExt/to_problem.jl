component_vector(T, parts) = isempty(parts) ? ComponentVector{T}() : ComponentVector{T}(parts)

starts(T, parameters) = component_vector(T, (; (Symbol(p["name"]) => p["start"] for p in parameters)...))

"Stands in for a likelihood that the file could not hold."
struct MissingLikelihood end

(::MissingLikelihood)(_...) = throw(ArgumentError("A fit needs the likelihood. Pass py to load_problem."))

"Raise for what `parts` does not supply, or only warn where its argument is `optional`."
function require_parts(lacks, parts, optional, warn)
    lines = String[]
    for lack in lacks
        argument, name = lack["argument"], get(lack, "parameter", nothing)
        HVIBridge.droppable(lack) === nothing || continue
        given = get(parts, Symbol(argument), nothing)
        (name === nothing ? given !== nothing : haskey(given, Symbol(name))) && continue
        what, remedy = name === nothing ? (lack["what"], "pass $argument") :
            ("$(lack["what"]) for $name", "pass $argument with an entry for $name")
        argument in optional ? warn("Dropped $what. Predictions are the same. For a further fit, $remedy.") :
            push!(lines, "$what: $remedy")
    end
    isempty(lines) || throw(ArgumentError(
        "The problem refers to what Julia cannot rebuild:\n- " * join(lines, "\n- ")))
    return nothing
end

"HVI.jl's `(xM, xP, y_o, y_unc, i_sites)`. Sites to predict have no observations."
function batch_of(T, data, first_site, warn, sd)
    raw = HVIBridge.covariates(data)
    xM, n = T.(raw), size(raw, 2)
    any(>(1e-3), abs.(xM .- raw) ./ sd) && warn(
        "Rounding to $T changes covariates by over a thousandth of their sd. " *
        "Centre them first, or use dtype float64.")
    xP, _ = HVIBridge.driver_matrix(T, data["xP"], n)
    y_o, y_unc = haskey(data, "y_o") ? map(Matrix{T}, HVIBridge.observations(data)) :
        (fill(T(NaN), 1, n), zeros(T, 1, n))
    return (; xM, xP, y_o, y_unc, i_sites=first_site:(first_site + n - 1))
end

process_applicator(f::HVI.AbstractPBMApplicator, form, n_batch; _...) = f
function process_applicator(model, form, n_batch; templates...)
    f = AsExpected(model)
    form == :site && return HVI.PBMSiteApplicator(f; templates...)
    form == :population && return HVI.PBMPopulationApplicator(f, n_batch; templates...)
    form == :population_global && return HVI.PBMPopulationGlobalApplicator(f, n_batch; templates...)
    throw(ArgumentError("form must be site, population or population_global, not $form."))
end

function stacked_transforms(T, parameters, given)
    isempty(parameters) && return Stacked((identity,), (1:0,))
    bijectors = map(parameters) do p
        get(() -> build_transform(T, p["transform"]), given, Symbol(p["name"]))
    end
    return Stacked(Tuple(bijectors), Tuple(k:k for k in eachindex(parameters)))
end

function posterior_vector(T, q, variances, θP)
    μP = isempty(θP) ? θP : ComponentArray(T.(q["mu_P"]), getaxes(θP))
    return ComponentVector(;
        logσ2_ζP=T.(q["log_var_P"]), variances..., ρsP=T.(q["rho_P"]), ρsM=T.(q["rho_M"]), μP)
end

function HVIBridge.to_problem(
    record::AbstractDict; f, form=:site, drop=(), engine=:Lux, warn=default_warn,
    py=nothing, g=nothing, priors=Dict(), transforms=Dict(), penalty=nothing, optional=("py", "priors"),
)
    penalty === nothing || require_dev(HAS_PENALTY, "penalty in its problems")
    keep = [HVIBridge.held(record); penalty === nothing ? Symbol[] : :penalties]
    record = HVIBridge.restrict(record; keep, drop, warn)
    require_parts(record["lacks"], (; py, g, priors, transforms), optional, warn)
    haskey(record, "train_data") || throw(ArgumentError(
        "HVI.jl needs training data. In Python, attach them with prob.replace(train_data=...)."))
    T = HVIBridge.NUMBERS[record["dtype"]]
    P, M = record["theta_P"], record["theta_M"]
    signed = [p for p in [P; M] if haskey(p, "transform") && reaches_negative(p["transform"])]
    isempty(signed) || warn(
        "While it fits, HVI.jl clamps all parameters to positive values, and " *
        "$(join(names_of(signed), ", ")) can be negative. Its predictions are not clamped.")
    streams = HVIBridge.stream_names(record["train_data"])
    length(streams) > 1 && warn(
        "HVI.jl has one matrix of observations, so the streams $(join(streams, ", ")) lie one " *
        "below the other. f must return them joined in that order.")
    sd = get(record, "x_sd", 1.0)
    train = batch_of(T, record["train_data"], 1, warn, sd)
    n_covar, n_site = size(train.xM)
    test = haskey(record, "test_data") ? batch_of(T, record["test_data"], n_site + 1, warn, sd) : (;)
    n_batch = min(record["batch_size"], n_site)
    θP, θM = starts(T, P), starts(T, M)
    θFix = component_vector(T, named_tuple(a -> ndims(a) == 0 ? T(a[]) : T.(turned(a)), record["theta_fix"]))
    _, shapes = HVIBridge.driver_matrix(T, record["train_data"]["xP"], n_site)
    xPvec = component_vector(T, HVIBridge.template(T, shapes))
    app, ϕg = g === nothing ? build_network(T, record, Symbol(engine)) : g
    all_priors = Dict{Symbol,Distribution}(
        Symbol(p["name"]) => get(() -> build_prior(T, p["prior"]), priors, Symbol(p["name"]))
        for p in [P; M] if haskey(p, "prior") || haskey(priors, Symbol(p["name"])))
    lacks_py = any(lack -> lack["argument"] == "py", record["lacks"])
    approx, variances = build_approximation(T, record)
    return HVI.HybridProblem(
        θM, posterior_vector(T, record["posterior"], variances, θP), wrapped(T, app, record), ϕg,
        process_applicator(f, Symbol(form), n_batch; θP, θM, θFix, xPvec),
        all_priors, something(py, lacks_py ? MissingLikelihood() : HVI.neg_logden_indep_normal),
        stacked_transforms(T, M, transforms), stacked_transforms(T, P, transforms),
        DataLoader(Tuple(train); batchsize=n_batch, partial=false), test,
        (HAS_N_COVAR ? (n_covar,) : ())..., n_site, n_batch;
        cor_ends=map(group -> HVIBridge.cor_ends_of(record, names_of(group)), (; P, M)),
        pbm_covars=Tuple(Symbol.(record["pbm_covars"])),
        approx, (penalty === nothing ? (;) : (; penalty_computer=penalty))...,
    )
end
