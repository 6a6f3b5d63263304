"`prob` with the values of the optimiser's vector: the weights, then `ϕq` or only its `μP`."
function with_values(prob, u, point)
    u, n, ϕq = Array(getdata(u)), length(prob.ϕg), copy(prob.ϕq)
    point ? (ϕq.μP .= u[(n + 1):end]) : (ϕq .= u[(n + 1):end])
    return HVI.HybridProblem(prob; ϕg=u[1:n], ϕq)
end

"A prior whose own parameters Zygote does not differentiate."
struct ConstantPrior{D}
    prior::D
end

function Distributions.logpdf(constant::ConstantPrior, x::Real)
    return logpdf(HVI.ChainRulesCore.ignore_derivatives(constant.prior), x)
end

"HVI.jl broadcasts over the globals' priors, where Zygote fails if their families differ."
function differentiable(prob)
    allequal(typeof(prob.priors[name]) for name in keys(HVI.get_hybridproblem_θP(prob))) && return prob
    return HVI.HybridProblem(prob; priors=Dict(k => ConstantPrior(d) for (k, d) in prob.priors))
end

encoded_values(prob) = HVIBridge.encode(fitted_record(prob, Any[], default_warn))

"""
Run HVI.jl's `solve`, and return the fitted values in the exchange format. `n_MC = nothing` asks
for the point solver. `report(loss, values)` runs at each step and returns `true` to stop;
`values()` gives the current ones. `clusters` numbers each site's cluster from 1.
"""
function HVIBridge.fit(
    prob::HVI.HybridProblem, alg, report; n_MC, epochs, seed, omit_priors, gdevs,
    clusters=nothing, cluster_rep=1,
)
    point, steps, pooling = n_MC === nothing, 0, (;)
    if clusters !== nothing
        require_dev(has_clusters(), "clusters of sites")
        point && cluster_rep != 1 && throw(ArgumentError(
            "HVI.jl's point solver has no cluster_rep. Leave it out, or fit with hvi."))
        pooling = (; clusters=Vector{Int}(clusters), (point ? (;) : (; cluster_rep))...)
    end
    total = epochs * length(prob.train_dataloader)
    function callback(state, loss)
        steps += 1
        # After the last step, Optimization.jl reports once more.
        steps <= total && report(Float64(loss), () -> encoded_values(with_values(prob, state.u, point)))
    end
    solver = point ? HVI.HybridPointSolver(; alg) : HVI.HybridPosteriorSolver(; alg, n_MC)
    result = solve(differentiable(prob), solver; rng=Xoshiro(seed), epochs, callback, pooling...,
        gdevs=NamedTuple{(:gdev_M, :gdev_P)}(gdevs), is_omit_priors=Val(omit_priors))
    return encoded_values(result.probo)
end

"Run HVI.jl's `predict_hvi`. The arrays have hvi's axes reversed, and are on the CPU."
function HVIBridge.predict(prob::HVI.HybridProblem; n_sample_pred, seed, gdevs)
    found = HVI.predict_hvi(Xoshiro(seed), prob; n_sample_pred, gdevs=NamedTuple{(:gdev_M, :gdev_P)}(gdevs))
    θM = permutedims(plain(found.θsMs_tr), (2, 1, 3))
    extra = RETURNS_PAIRS ? plain(found.addq) : zeros(0)
    return plain(found.θsP), θM, plain(found.y), extra, Float64(found.entropy_ζ)
end
