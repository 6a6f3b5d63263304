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
    kind = record["scaling"]["kind"]
    loc, scale = T.(record["scaling"]["loc"]), T.(record["scaling"]["scale"])
    kind == "normal" && return HVI.NormalScalingModelApplicator(app, loc, scale)
    return kind == "none" ? app : HVI.RangeScalingModelApplicator(loc, scale, app)
end

"Gather the wrappers around a network into `loc + scale * h(output)` and a standardisation."
function unwrapped(app, n_out)
    normal, loc, scale, moments = false, zeros(n_out), ones(n_out), nothing
    while true
        if app isa StandardizingApplicator && moments === nothing
            moments = (; app.mean, app.sd)
        elseif normal
            break
        elseif app isa HVI.NormalScalingModelApplicator
            normal, loc, scale = true, loc .+ scale .* app.μ, scale .* app.σ
        elseif app isa HVI.RangeScalingModelApplicator
            loc, scale = loc .+ scale .* app.offset, scale .* app.width
        elseif app isa HVI.MagnitudeModelApplicator
            scale = scale .* app.multiplier
        else
            break
        end
        app = app.app
    end
    return (; app, normal, loc, scale, moments)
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

function scaling_record((; normal, loc, scale), layers)
    bounded = layers !== nothing && layers[end]["activation"] == "logistic"
    plain = iszero(loc) && all(isone, scale)
    kind = normal ? "normal" : plain ? "none" : bounded ? "range" : "prior"
    return Record("kind" => kind, "loc" => Any[loc...], "scale" => Any[scale...])
end
