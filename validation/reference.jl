# HVI.jl's side of cross_language.py. It calls HVI.jl's own functions, with given noise.
module Reference

using ComponentArrays: getdata
using HybridVariationalInference
using OptimizationOptimisers: Adam
using Random: Random, Xoshiro
using Zygote: Zygote
import HybridVariationalInference as HVI

"A generator whose normal draws are given: first those of the globals, then of the sites."
mutable struct Replay{T} <: Random.AbstractRNG
    noise::NTuple{2,Matrix{T}}
    calls::Int
end

function Random.randn(rng::Replay{T}, ::Type{T}, n_draw::Integer, n::Integer) where {T}
    noise = rng.noise[mod1(rng.calls += 1, 2)]
    size(noise) == (n_draw, n) || error("HVI.jl asks for noise of size $((n_draw, n))")
    return noise
end

"Draws, predictions, loss terms and the gradient on the first batch, by name."
function under_noise(prob, eps_P, eps_M)
    rng = Replay((Matrix(eps_P), Matrix(eps_M)), 0)
    xM, xP, y_o, y_unc, i_sites = first(prob.train_dataloader)
    (; θP, θM) = get_hybridproblem_par_templates(prob)
    (; ϕ, interpreters) = init_hybrid_params(prob.ϕg, prob.ϕq)
    priorsP, priorsM = (Tuple(prob.priors[k] for k in keys(θ)) for θ in (θP, θM))
    transMs = StackedArray(prob.transM, prob.n_batch)
    shared = (; int_ϕg_ϕq=interpreters.ϕg_ϕq, int_ϕq=interpreters.ϕq, n_MC=size(eps_M, 1),
        prob.cor_ends, pbm_covar_indices=HVI.get_pbm_covar_indices(θP, prob.pbm_covars), is_testmode=false)
    loss = (; shared..., prob.transP, transMs, priorsP, priorsM, prob.approx, cdev=identity,
        trans_mP=StackedArray(prob.transP, shared.n_MC), trans_mMs=StackedArray(transMs.stacked, shared.n_MC),
        is_omit_priors=Val(false), zero_prior_logdensity=zero(eltype(ϕ)))
    arguments = (prob.g, prob.f_batch, prob.py, xM, xP, y_o, y_unc, i_sites)
    terms = HVI.neg_elbo_gtf_components(rng, getdata(ϕ), arguments...; loss...)
    total, slopes = Zygote.withgradient(u -> neg_elbo_gtf(rng, u, arguments...; loss...), getdata(ϕ))
    gradient = interpreters.ϕg_ϕq(only(slopes))
    ζP, ζM, _ = HVI.generate_ζ(prob.approx, rng, prob.g, getdata(ϕ), xM; shared..., i_sites)
    y = stack(axes(ζM, 3)) do k
        prob.f_batch(prob.transP(ζP[:, k]), transMs(ζM[:, :, k]), xP)
    end
    return Dict(
        "zeta_P" => Matrix(ζP), "zeta_M" => permutedims(ζM, (2, 3, 1)), "y" => permutedims(y, (1, 3, 2)),
        "nLy" => terms.nLy, "neg_log_prior" => terms.neg_log_prior, "neg_log_jac" => terms.neg_log_jac,
        "entropy" => terms.entropy_ζ, "total" => total,
        "gradient_g" => Vector(gradient.ϕg), "gradient_q" => Vector(gradient.ϕq),
    )
end

"The tutorial's fit and prediction, with nothing of the bridge in between."
function tutorial_solve(prob, epochs)
    solve = HVI.CommonSolve.solve
    return solve(prob, HybridPosteriorSolver(; alg=Adam(0.02), n_MC=3); rng=Xoshiro(0), epochs).probo
end

tutorial_predict(prob, n_sample_pred) = size(predict_hvi(Xoshiro(0), prob; n_sample_pred).y)

end
