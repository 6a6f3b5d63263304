# The sites' variances: an approximation of HVI.jl with its entries of ϕq, and a record.

"The approximation of `record`, and its entries of `ϕq`."
function build_approximation(T, record)
    q, kind = record["posterior"], record["approximation"]["kind"]
    if kind == "mean_var_sep"
        return HVI.MeanVarSepHVIApproximation(), (; logσ2_ζMs=T.(record["rows"]["log_var"]))
    elseif kind == "mean_scaling"
        return build_variance_scaling(T.(q["log_var_M"]), HVIBridge.factor_of(record))
    end
    slope = q["slope_M"] ./ q["slope_unit"]
    level = q["log_var_M"] .- slope .* q["slope_origin"]
    return HVI.MeanHVIApproximation(), (; coef_logσ2_ζMs=T.(permutedims([level slope])))
end

"HVI.jl fixes the log variance of each block's last member, and fits the others' offsets from it."
function build_variance_scaling(log_var::Vector{T}, block_of) where {T}
    last_of = [findlast(==(block), block_of) for block in block_of]
    is_fitted = last_of .!= eachindex(block_of)
    ends = [count(<=(block), block_of) for block in 1:maximum(block_of)]
    bases = log_var[last_of]
    approx = HVI.MeanScalingHVIApproximation{T}(ends, bases, cumsum(is_fitted) .* is_fitted, block_of)
    return approx, (; logσ2_ζM_offsets=(log_var - bases)[is_fitted])
end

is_variance_scaling(approx) = HAS_VARIANCE_SCALING && approx isa HVI.MeanScalingHVIApproximation

"How many outputs of the network follow the site means."
n_factors(approx) = is_variance_scaling(approx) ? length(approx.scalingblocks_ends) : 0

"The entries `approximation`, `posterior` and `rows`, as far as they concern the sites' variances."
function variance_record(prob)
    (; approx, ϕq), n = prob, length(prob.θM)
    require_known_fields(approx)
    function own(name)
        require_known("ϕq", keys(ϕq), (name, :μP, :logσ2_ζP, :ρsP, :ρsM))
        return plain(ϕq[name])
    end
    settings, q, rows = Record(), Record(), Record()
    if approx isa Union{HVI.MeanHVIApproximation,HVI.MeanHVIApproximationMat}
        settings["kind"] = "mean"
        q["log_var_M"], q["slope_M"] = map(collect, eachrow(reshape(own(:coef_logσ2_ζMs), 2, n)))
        q["slope_origin"], q["slope_unit"] = zeros(n), ones(n)
    elseif approx isa HVI.MeanVarSepHVIApproximation
        settings["kind"] = "mean_var_sep"
        rows["log_var"] = own(:logσ2_ζMs)[:, prob.train_dataloader.data[5]]
    elseif is_variance_scaling(approx)
        names = collect(keys(prob.θM))
        settings["kind"] = "mean_scaling"
        settings["blocks"] = Any[names[approx.idxs_repblocks .== k] for k in 1:n_factors(approx)]
        q["log_var_M"] = approx.logσ2_ζM_bases + [0; own(:logσ2_ζM_offsets)][approx.idxs_par0 .+ 1]
    else
        throw(ArgumentError("hvi has no $(short_name(approx)). Use MeanHVIApproximation."))
    end
    return Record("approximation" => settings, "posterior" => q, "rows" => rows)
end
