# HVI.jl's branches main and dev have one version number, so each difference is looked up.

const HAS_RANGES = hasfield(HVI.NormalScalingModelApplicator, :range_scaled)
const HAS_VARIANCE_SCALING = isdefined(HVI, :MeanScalingHVIApproximation)
const HAS_PENALTY = hasfield(HVI.HybridProblem, :penalty_computer)
const HAS_N_COVAR = hasfield(HVI.HybridProblem, :n_covar)
const RETURNS_PAIRS = HVI.NullPBMApplicator()(zeros(1), zeros(1, 1), zeros(1, 1)) isa Tuple

has_clusters() = any(method -> :cluster_rep in Base.kwarg_decl(method), methods(solve))

function require_dev(is_there, what)
    is_there || throw(ArgumentError(
        "This HVI.jl has no $what. Use its dev branch (commit a31ad10), or fit with hvi."))
    return nothing
end

"What `restrict` can keep for this HVI.jl. With `pbm_covars`, it cannot sample scaled variances."
function HVIBridge.held(record::AbstractDict)
    return HAS_VARIANCE_SCALING && isempty(record["pbm_covars"]) ? [:variance_scaling] : Symbol[]
end

"A process model that returns `y` or `(y, extra)`, whichever this HVI.jl expects."
struct AsExpected{F} <: Function
    f::F
end

(model::AsExpected)(args...) = expected(model.f(args...))

expected(pair::Union{Tuple,NamedTuple}) = RETURNS_PAIRS ? (pair[1], pair[2]) : pair[1]
expected(y::Number) = expected([y])
expected(y::AbstractArray) = RETURNS_PAIRS ? (y, no_rows(y)) : y

no_rows(y) = HVI.ChainRulesCore.ignore_derivatives(() -> similar(getdata(y), 0, size(y)[2:end]...))

# The dev branch needs each site's own log Jacobian, and has that for three bijectors only.
if isdefined(HVI, :with_logabsdet_jacobians)
    const Affine = Union{Bijectors.Shift{<:Real},Bijectors.Scale{<:Real}}

    log_slope(::Bijectors.Shift) = false
    log_slope(b::Bijectors.Scale) = log(abs(b.a))

    function HVI.with_logabsdet_jacobians(b::ComposedFunction{<:Affine}, x::AbstractArray)
        y, log_jacobians = HVI.with_logabsdet_jacobians(b.inner, x)
        outer = HVI.ChainRulesCore.ignore_derivatives(b.outer)
        return outer(y), log_jacobians .+ log_slope(outer)
    end
end

"The fields of HVI.jl's structs that the bridge knows. Any other may change the result."
const FIELDS = (
    HybridProblem=(:θM, :f_batch, :g, :ϕg, :ϕq, :priors, :py, :transM, :transP, :cor_ends,
        :train_dataloader, :test_data, :n_covar, :n_site, :n_batch, :pbm_covars, :approx,
        :penalty_computer),
    NormalScalingModelApplicator=(:app, :μ, :σ, :range_scaled),
    RangeScalingModelApplicator=(:app, :offset, :width, :range_scaled),
    MagnitudeModelApplicator=(:app, :multiplier, :range_scaled),
    SimpleChainsApplicator=(:m,),
    LuxApplicator=(:stateful_layer_test, :stateful_layer_train, :int_ϕ, :is_testmode),
    FluxApplicator=(:rebuild,),
    PartricFluxApplicator=(:rebuild,),
    PBMSiteApplicator=(:fθ, :intθ1, :int_xPsite, :θFix),
    PBMPopulationApplicator=(:fθpop, :θFixm, :rep_fac, :intθ, :int_xP),
    PBMPopulationGlobalApplicator=(:fθpop, :θFix, :intθs, :intθg, :int_xP),
    MeanHVIApproximation=(),
    MeanHVIApproximationMat=(),
    MeanVarSepHVIApproximation=(),
    MeanScalingHVIApproximation=(:scalingblocks_ends, :logσ2_ζM_bases, :idxs_par0, :idxs_repblocks),
)

function require_known(owner, found, known)
    issubset(found, known) || throw(ArgumentError(
        "$owner has $(join(setdiff(found, known), ", ")), which HVIBridge does not know and which " *
        "may change the result. Use HVI.jl's commit ffa019f (main) or a31ad10 (dev)."))
    return nothing
end

function require_known_fields(value)
    name, found = nameof(typeof(value)), fieldnames(typeof(value))
    return require_known(name, found, get(FIELDS, name, found))
end
