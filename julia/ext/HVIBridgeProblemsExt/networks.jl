"""
    StandardizingApplicator(app, mean, sd)

Gives `app` the inputs `(x - mean) / sd`, so that a problem keeps its covariates in raw units.
"""
struct StandardizingApplicator{A,V} <: HVI.AbstractModelApplicator
    app::A
    mean::V
    sd::V
end

function HVI.apply_model(app::StandardizingApplicator, x, ϕ; kwargs...)
    return HVI.apply_model(app.app, HVIBridge.standardized.(x, app.mean, app.sd), ϕ; kwargs...)
end

"""
    VarianceFactorApplicator(app, n_mean)

Puts the outputs of `app` after the first `n_mean` through a logistic. hvi's network gives the log
factors of the variances, and HVI.jl takes the logit of what it gets.
"""
struct VarianceFactorApplicator{A} <: HVI.AbstractModelApplicator
    app::A
    n_mean::Int
end

function HVI.apply_model(app::VarianceFactorApplicator, x, ϕ; kwargs...)
    y = HVI.apply_model(app.app, x, ϕ; kwargs...)
    rows(at) = y isa AbstractVector ? y[at] : y[at, :]
    return vcat(rows(1:app.n_mean), HVI.logistic.(rows((app.n_mean + 1):size(y, 1))))
end

function build_network(T, record, engine)
    hasmethod(HVIBridge.dense_applicator, (Val{engine}, Type, Vector)) || throw(ArgumentError(
        engine in (:Lux, :SimpleChains) ? "Run `using $engine` first, to build the network." :
        "The engine must be Lux or SimpleChains, not $engine."))
    engine == :SimpleChains && !isempty(record["pbm_covars"]) && throw(ArgumentError(
        "With pbm_covars, HVI.jl's gradient through SimpleChains is wrong. Use the engine Lux."))
    layers = record["network"]
    return HVIBridge.dense_applicator(Val(engine), T, layers), HVIBridge.flat_weights(T, layers)
end

"Put the standardisation and the scaling of `record` around `app`."
function wrapped(T, app, record)
    mean, sd = get(record, "x_mean", Float64[]), get(record, "x_sd", Float64[])
    if !isempty(mean) && record["standardize"]
        n = length(record["pbm_covars"])
        app = StandardizingApplicator(app, Float64[mean; zeros(n)], Float64[sd; ones(n)])
    end
    scaling, has_factors = record["scaling"], record["approximation"]["kind"] == "mean_scaling"
    kind, loc, scale = scaling["kind"], T.(scaling["loc"]), T.(scaling["scale"])
    normal = [kind == "normal" && k - 1 ∉ get(scaling, "linear", ()) for k in eachindex(loc)]
    allequal(normal) || require_dev(HAS_RANGES, "normal scaling of only some outputs")
    ends = [findall(!iszero, diff(normal)); length(loc)]
    kind == "none" || for rows in UnitRange.([0; ends[1:(end - 1)]] .+ 1, ends)
        range = HAS_RANGES ? (has_factors || length(ends) > 1 ? rows : 1:0,) : ()  # 1:0 is all
        app = normal[first(rows)] ?
            HVI.NormalScalingModelApplicator(app, loc[rows], scale[rows], range...) :
            HVI.RangeScalingModelApplicator(loc[rows], scale[rows], app, range...)
    end
    return has_factors && kind in ("prior", "none") ? VarianceFactorApplicator(app, length(loc)) : app
end

"Whether a wrapper takes the normal quantile, and its loc and scale."
scaling_of(app) = nothing
scaling_of(app::HVI.NormalScalingModelApplicator) = true, app.μ, app.σ
scaling_of(app::HVI.RangeScalingModelApplicator) = false, app.offset, app.width
scaling_of(app::HVI.MagnitudeModelApplicator) = false, 0, app.multiplier

"`outer` with the wrapper `app` gathered too, or `nothing` if that does not fit hvi's scaling."
function peeled(app::StandardizingApplicator, outer)
    return outer.moments === nothing ? (; outer..., app.app, moments=(; app.mean, app.sd)) : nothing
end

function peeled(app::VarianceFactorApplicator, outer)
    fits = app.n_mean == length(outer.loc) && !outer.log_factors && !any(outer.normal)
    return fits ? (; outer..., app.app, log_factors=true) : nothing
end

function peeled(app, outer)
    require_known_fields(app)
    (scaling = scaling_of(app)) === nothing && return nothing
    means = eachindex(outer.loc)
    n = length(means) + outer.n_factor
    rows = HAS_RANGES && !isempty(app.range_scaled) ? app.range_scaled : 1:n
    issubset(rows, 1:n) && all(a -> length(a) in (1, length(rows)), scaling) || return nothing
    normal, loc, scale = falses(n), zeros(n), ones(n)
    foreach((whole, own) -> whole[rows] .= own, (normal, loc, scale), scaling)
    changed = @. normal | (loc != 0) | (scale != 1)
    any(changed .& [outer.normal; trues(outer.n_factor)]) && return nothing
    first(scaling) && outer.log_factors && return nothing
    return (; outer..., app.app, normal=outer.normal .| normal[means],
        loc=outer.loc .+ outer.scale .* loc[means], scale=outer.scale .* scale[means])
end

"""
Gather the wrappers around a problem's network into a standardisation and `loc + scale * h(output)`
for the site means. The `n_factor` outputs after those give log factors, or else their logits do.
"""
function unwrapped(prob)
    n = length(prob.θM)
    outer = (; app=prob.g, normal=falses(n), loc=zeros(n), scale=ones(n), moments=nothing,
        n_factor=n_factors(prob.approx), log_factors=false)
    while (inner = peeled(outer.app, outer)) !== nothing
        outer = inner
    end
    return outer
end

# Layers are known by package and name, so that exporting needs none of the three engines.
origin(value) = nameof(Base.moduleroot(parentmodule(typeof(value)))) => nameof(typeof(value))

const ACTIVATIONS = Dict(
    :Base => Dict(:identity => "identity", :tanh => "tanh", :tanh_fast => "tanh"),
    :LogExpFunctions => Dict(:logistic => "logistic", :log1pexp => "softplus", :softplus => "softplus"),
    :SLEEFPirates => Dict(:tanh_fast => "tanh", :sigmoid_fast => "logistic"),
    :VectorizationBase => Dict(:relu => "relu"),
    :NNlib => Dict(
        :σ => "logistic", :sigmoid_fast => "logistic", :tanh_fast => "tanh", :gelu_tanh => "gelu",
        (name => String(name) for name in (:relu, :softplus, :swish, :gelu, :elu, :leakyrelu))...,
    ),
)

function activation_name(f)
    known = get(ACTIVATIONS, first(origin(f)), Dict())
    f isa Function && haskey(known, nameof(f)) || throw(Unknown("the activation $f"))
    return known[nameof(f)]
end

dense(n_out, bias, f) = Any[(; n_out=Int(n_out), bias, activation=activation_name(f))]

"Dense layers as NamedTuples, dropout as its factor in prediction, activations as their names."
function layers_of(layer)
    kind = origin(layer)
    if kind in (:SimpleChains => :SimpleChain, :Lux => :Chain, :Flux => :Chain)
        return reduce(vcat, map(layers_of, collect(values(layer.layers))); init=Any[])
    end
    kind == (:SimpleChains => :TurboDense) &&
        return dense(layer.outputdim, first(typeof(layer).parameters), layer.f)
    kind == (:Lux => :Dense) && return dense(layer.out_dims, Bool(layer.use_bias), layer.activation)
    kind == (:Flux => :Dense) && return dense(size(layer.weight, 1), layer.bias !== false, layer.σ)
    kind == (:SimpleChains => :Dropout) && return Any[1 - layer.p / typemax(UInt32)]
    kind in (:Lux => :Dropout, :Flux => :Dropout) && return Any[1.0]
    kind == (:SimpleChains => :Activation) && return Any[activation_name(layer.f)]
    kind == (:Lux => :NoOpLayer) && return Any[]
    throw(Unknown("the layer $(short_name(layer))"))
end

function chain_of(app)
    name = nameof(typeof(app))
    name == :SimpleChainsApplicator && return app.m
    name == :LuxApplicator && return app.stateful_layer_test.model
    name in (:FluxApplicator, :PartricFluxApplicator) && return app.rebuild.model
    throw(Unknown("the applicator $name"))
end

function layer_records(app, ϕg, n_in, warn)
    found, rest, factor, layers = Any[], Vector(getdata(ϕg)), 1.0, layers_of(chain_of(app))
    take(n) = n <= length(rest) ? splice!(rest, 1:n) : throw(Unknown("a chain with shared weights"))
    for layer in layers
        if layer isa Real
            factor *= layer
        elseif layer isa String
            !isempty(found) && found[end]["activation"] == "identity" && factor == 1 ||
                throw(Unknown("an activation that does not follow a linear layer"))
            found[end]["activation"] = layer
        else
            weight = eltype(rest)(factor) .* reshape(take(layer.n_out * n_in), layer.n_out, n_in)
            push!(found, Record("weight" => weight, "activation" => layer.activation))
            layer.bias && (found[end]["bias"] = take(layer.n_out))
            n_in, factor = layer.n_out, 1.0
        end
    end
    isempty(rest) && factor == 1 && !isempty(found) ||
        throw(Unknown("a chain whose dense layers do not account for its output"))
    any(layer -> layer isa Real, layers) && warn(
        "The network's dropout layers are left out. Predictions are the same, but a further " *
        "fit runs without dropout.")
    return found
end

function scaling_record((; normal, loc, scale, n_factor, log_factors), layers)
    record = Record("loc" => Any[loc...], "scale" => Any[scale...])
    any(normal) && return Record(record..., "kind" => "normal", "linear" => Any[(findall(!, normal) .- 1)...])
    is_identity = iszero(loc) && all(isone, scale)
    in_unit = layers !== nothing &&
        (n_factor > 0 ? !log_factors : layers[end]["activation"] == "logistic" && !is_identity)
    return Record(record..., "kind" => in_unit ? "range" : is_identity ? "none" : "prior")
end
