"The result of `read()`, or `nothing` with a note in `lacks` if the format cannot hold it."
function or_lack(read, lacks, argument, parameter=nothing)
    try
        return read()
    catch cause
        cause isa Unknown || rethrow()
        push!(lacks, Record("argument" => argument, "what" => cause.what, "parameter" => parameter))
        return nothing
    end
end

function parameter_records(θ, stacked, priors, lacks)
    isempty(θ) && return Any[]
    length(θ) == length(keys(θ)) && all(name -> θ[name] isa Real, keys(θ)) || throw(ArgumentError(
        "hvi estimates numbers, not arrays. Give each element its own name and prior."))
    return Any[
        Record(
            "name" => String(name),
            "start" => θ[name],
            "prior" => or_lack(() -> prior_record(get(priors, name, nothing)), lacks, "priors", name),
            "transform" => or_lack(lacks, "transforms", name) do
                transform_record(stacked.bs[findfirst(range -> k in range, stacked.ranges_in)])
            end,
        ) for (k, name) in enumerate(keys(θ))
    ]
end

"The fixed parameters, and the positions of the drivers in a column of `xP`."
function process_parts(app, xP)
    require_known_fields(app)
    positions(axis) = ComponentArray(collect(axes(xP, 1)), axis)
    if app isa HVI.PBMSiteApplicator
        return app.θFix, positions(first(getaxes(app.int_xPsite)))
    elseif app isa HVI.PBMPopulationApplicator
        return app.θFixm[1, :], positions(first(getaxes(app.int_xP)))
    elseif app isa HVI.PBMPopulationGlobalApplicator
        return app.θFix, positions(first(getaxes(app.int_xP)))
    end
    return (;), xP isa ComponentArray ? positions(first(getaxes(xP))) : nothing
end

plain(value::Number) = fill(value)
plain(value::AbstractArray) = Array(getdata(value))

components(vector) = isempty(vector) ? () : (name => plain(vector[name]) for name in keys(vector))

function data_record(batch, positions)
    (length(batch) < 4 || isempty(batch[3])) && return nothing
    xM, xP, y_o, y_unc = map(plain, values(batch)[1:4])
    n = size(y_o)[end]
    drivers = (name => ndims(at) == 0 ? xP[at[], :] : xP[turned(at), :] for (name, at) in components(positions))
    return Record(
        (isempty(xM) ? () : ("xM" => xM,))...,
        "xP" => named_list(drivers),
        "y_o" => reshape(y_o, :, n),
        "y_unc" => reshape(y_unc, :, n),
        "site_ids" => length(batch) > 4 && allunique(batch[5]) ? collect(batch[5]) : collect(1:n),
        "impute" => any(isnan, xM),
    )
end

"The weights and the posterior: all that a fit changes."
function fitted_record(prob, lacks, warn)
    ϕq, record = prob.ϕq, variance_record(prob)
    merge!(record["posterior"], Record(
        "mu_P" => plain(ϕq.μP),
        "log_var_P" => plain(ϕq.logσ2_ζP),
        "rho_P" => HVIBridge.used_correlations(plain(ϕq.ρsP), prob.cor_ends.P, warn),
        "rho_M" => HVIBridge.used_correlations(plain(ϕq.ρsM), prob.cor_ends.M, warn),
    ))
    n_in = size(prob.train_dataloader.data[1], 1) + length(prob.pbm_covars)
    record["network"] = or_lack(() -> layer_records(unwrapped(prob).app, prob.ϕg, n_in, warn), lacks, "g")
    return record
end

"`drivers` is a ComponentVector shaped like a column of `xP`, where the problem does not name them."
function HVIBridge.from_problem(prob::HVI.HybridProblem; drivers=nothing, warn=default_warn)
    require_known_fields(prob)
    lacks, batch = Any[], prob.train_dataloader.data
    θP, θM = HVI.get_hybridproblem_θP(prob), prob.θM
    θFix, positions = process_parts(prob.f_batch, batch[2])
    drivers === nothing || (positions = ComponentArray(collect(1:length(drivers)), getaxes(drivers)))
    positions === nothing && throw(ArgumentError(
        "$(short_name(prob.f_batch)) does not name the rows of xP. Pass drivers, a " *
        "ComponentVector shaped like one column."))
    prob.py === HVI.neg_logden_indep_normal ||
        or_lack(() -> throw(Unknown("the likelihood $(short_name(prob.py))")), lacks, "py")
    if HAS_PENALTY && !(prob.penalty_computer isa HVI.ZeroPenaltyComputer)
        what = "the penalty $(short_name(prob.penalty_computer)) (None leaves it out)"
        push!(lacks, Record("argument" => "penalty", "what" => what))
    end
    record, wrappers = fitted_record(prob, lacks, warn), unwrapped(prob)
    if record["network"] === nothing && wrappers.n_factor > 0 && !any(wrappers.normal)
        last(lacks)["what"] *= " (let g end in the log factors of the variances)"
    end
    blocks = Any[
        collect(keys(θ))[(before + 1):own] for (θ, ends) in zip((θP, θM), prob.cor_ends)
        for (before, own) in zip([0; ends], ends) if own > before
    ]
    if wrappers.moments !== nothing
        record["x_mean"], record["x_sd"] = (a[axes(batch[1], 1)] for a in wrappers.moments)
    end
    merge!(record, Record(
        "dtype" => lowercase(string(eltype(prob.ϕq))),
        "stage" => "posterior",
        "n_batch" => prob.train_dataloader.batchsize,
        "batch_size" => prob.train_dataloader.batchsize,
        "theta_P" => parameter_records(θP, prob.transP, prob.priors, lacks),
        "theta_M" => parameter_records(θM, prob.transM, prob.priors, lacks),
        "theta_fix" => named_list(name => turned(a) for (name, a) in components(θFix)),
        "pbm_covars" => prob.pbm_covars,
        "cor_blocks" => blocks,
        "scaling" => scaling_record(wrappers, record["network"]),
        "standardize" => wrappers.moments !== nothing,
        "train_data" => data_record(batch, positions),
        "test_data" => data_record(prob.test_data, positions),
        "lacks" => lacks,
    ))
    return record
end

HVIBridge.from_problem(prob::HVI.AbstractHybridProblem; kwargs...) =
    HVIBridge.from_problem(HVI.HybridProblem(prob); kwargs...)
