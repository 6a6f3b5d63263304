component_vector(T, parts) = isempty(parts) ? ComponentVector{T}() : ComponentVector{T}(parts)

starts(T, parameters) = component_vector(T, (; (Symbol(p["name"]) => p["start"] for p in parameters)...))

function require_parts(lacks, parts)
    lines = String[]
    for lack in lacks
        argument, name = lack["argument"], get(lack, "parameter", nothing)
        given = get(parts, Symbol(argument), nothing)
        if name === nothing && given === nothing
            push!(lines, "$(lack["what"]): pass $argument")
        elseif name !== nothing && !haskey(given, Symbol(name))
            push!(lines, "$(lack["what"]) for $name: pass $argument with an entry for $name")
        end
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
    y_o = haskey(data, "y_o") ? T.(HVIBridge.only_stream(data["y_o"])) : fill(T(NaN), 1, n)
    y_unc = haskey(data, "y_unc") ? T.(HVIBridge.only_stream(data["y_unc"])) : zero(y_o)
    y_unc = ndims(y_unc) < 2 ? repeat(vec(y_unc), 1, n) : y_unc
    return (; xM, xP, y_o, y_unc, i_sites=first_site:(first_site + n - 1))
end

process_applicator(f::HVI.AbstractPBMApplicator, form, n_batch; _...) = f
function process_applicator(f, form, n_batch; templates...)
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

function posterior_vector(T, record, θP)
    q = record["posterior"]
    variances = if record["approximation"]["kind"] == "mean"
        slope = q["slope_M"] ./ q["slope_unit"]
        (; coef_logσ2_ζMs=T.(permutedims([q["log_var_M"] .- slope .* q["slope_origin"] slope])))
    else
        (; logσ2_ζMs=T.(record["rows"]["log_var"]))
    end
    μP = isempty(θP) ? θP : ComponentArray(T.(q["mu_P"]), getaxes(θP))
    return ComponentVector(;
        logσ2_ζP=T.(q["log_var_P"]), variances..., ρsP=T.(q["rho_P"]), ρsM=T.(q["rho_M"]), μP)
end

function HVIBridge.to_problem(
    record::AbstractDict; f, form=:site, drop=(), engine=:Lux, warn=default_warn,
    py=nothing, g=nothing, priors=Dict(), transforms=Dict(),
)
    record = HVIBridge.restrict(record; drop, warn)
    require_parts(record["lacks"], (; py, g, priors, transforms))
    haskey(record, "train_data") || throw(ArgumentError(
        "HVI.jl needs training data. In Python, attach them with prob.replace(train_data=...)."))
    T = HVIBridge.NUMBERS[record["dtype"]]
    P, M = record["theta_P"], record["theta_M"]
    signed = [p for p in [P; M] if haskey(p, "transform") && reaches_negative(p["transform"])]
    isempty(signed) || warn(
        "While it fits, HVI.jl clamps all parameters to positive values, and " *
        "$(join(names_of(signed), ", ")) can be negative. Its predictions are not clamped.")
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
        for p in [P; M])
    per_site = record["approximation"]["kind"] == "mean_var_sep"
    return HVI.HybridProblem(
        θM, posterior_vector(T, record, θP), wrapped(T, app, record), ϕg,
        process_applicator(f, Symbol(form), n_batch; θP, θM, θFix, xPvec),
        all_priors, something(py, HVI.neg_logden_indep_normal),
        stacked_transforms(T, M, transforms), stacked_transforms(T, P, transforms),
        DataLoader(Tuple(train); batchsize=n_batch, partial=false), test, n_covar, n_site, n_batch;
        cor_ends=map(group -> HVIBridge.cor_ends_of(record, names_of(group)), (; P, M)),
        pbm_covars=Tuple(Symbol.(record["pbm_covars"])),
        approx=per_site ? HVI.MeanVarSepHVIApproximation() : HVI.MeanHVIApproximation(),
    )
end
