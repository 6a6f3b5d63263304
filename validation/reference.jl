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

const IS_DEV = hasfield(HybridProblem, :penalty_computer)

"What the dev branch's loss takes in addition. Each site has a share of its cluster."
function dev_options(prob, θP, θM; clusters=1:(prob.n_site), cluster_rep=1)
    sizes = [count(==(own), clusters) for own in clusters]
    return (; prob.penalty_computer, frac_cluster_all=eltype(θM).(inv.(cluster_rep .* sizes)),
        intθP=ComponentArrayInterpreter(θP), intθMs=ComponentArrayInterpreter((prob.n_batch,), θM))
end

"The arguments of HVI.jl's loss on the first batch."
function loss_call(prob, eps_P, eps_M; pooling...)
    (; θP, θM) = get_hybridproblem_par_templates(prob)
    (; ϕ, interpreters) = init_hybrid_params(prob.ϕg, prob.ϕq)
    priorsP, priorsM = (Tuple(prob.priors[k] for k in keys(θ)) for θ in (θP, θM))
    transMs = StackedArray(prob.transM, prob.n_batch)
    shared = (; int_ϕg_ϕq=interpreters.ϕg_ϕq, int_ϕq=interpreters.ϕq, n_MC=size(eps_M, 1),
        prob.cor_ends, pbm_covar_indices=HVI.get_pbm_covar_indices(θP, prob.pbm_covars), is_testmode=false)
    loss = (; shared..., prob.transP, transMs, priorsP, priorsM, prob.approx, cdev=identity,
        trans_mP=StackedArray(prob.transP, shared.n_MC), trans_mMs=StackedArray(transMs.stacked, shared.n_MC),
        is_omit_priors=Val(false), zero_prior_logdensity=zero(eltype(ϕ)),
        (IS_DEV ? dev_options(prob, θP, θM; pooling...) : (;))...)
    arguments = (prob.g, prob.f_batch, prob.py, first(prob.train_dataloader)...)
    return (; rng=Replay((Matrix(eps_P), Matrix(eps_M)), 0), ϕ, arguments, shared, loss)
end

"The terms of the loss on the first batch, by hvi's names."
function loss_terms(prob, eps_P, eps_M; pooling...)
    (; rng, ϕ, arguments, loss) = loss_call(prob, eps_P, eps_M; pooling...)
    terms = HVI.neg_elbo_gtf_components(rng, getdata(ϕ), arguments...; loss...)
    return Dict(
        "nLy" => terms.nLy, "neg_log_jac" => terms.neg_log_jac, "entropy" => terms.entropy_ζ,
        "neg_log_prior" => IS_DEV ? terms.nLprior_P + terms.nLprior_M : terms.neg_log_prior,
        "loss_penalty" => terms.loss_penalty,
    )
end

"Draws, predictions, loss terms and the gradient on the first batch, by name."
function under_noise(prob, eps_P, eps_M; pooling...)
    (; rng, ϕ, arguments, shared, loss) = loss_call(prob, eps_P, eps_M; pooling...)
    xM, xP, _, _, i_sites = first(prob.train_dataloader)
    total, slopes = Zygote.withgradient(u -> neg_elbo_gtf(rng, u, arguments...; loss...), getdata(ϕ))
    gradient = shared.int_ϕg_ϕq(only(slopes))
    ζP, ζM, _ = HVI.generate_ζ(prob.approx, rng, prob.g, getdata(ϕ), xM; shared..., i_sites)
    y = stack(axes(ζM, 3)) do k
        result = prob.f_batch(prob.transP(ζP[:, k]), loss.transMs(ζM[:, :, k]), xP)
        IS_DEV ? first(result) : result
    end
    return Dict(
        "zeta_P" => Matrix(ζP), "zeta_M" => permutedims(ζM, (2, 3, 1)), "y" => permutedims(y, (1, 3, 2)),
        loss_terms(prob, eps_P, eps_M; pooling...)..., "total" => total,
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
