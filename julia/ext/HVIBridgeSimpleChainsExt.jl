module HVIBridgeSimpleChainsExt

using HVIBridge: HVIBridge
using HybridVariationalInference: HybridVariationalInference as HVI
using Random: Xoshiro
using SimpleChains: SimpleChain, TurboDense, relu, static

const ACTIVATIONS = Dict(
    "identity" => identity, "tanh" => tanh, "logistic" => HVI.logistic, "relu" => relu
)

function HVIBridge.dense_applicator(::Val{:SimpleChains}, T, layers)
    dense = map(layers) do layer
        haskey(ACTIVATIONS, layer["activation"]) || throw(ArgumentError(
            "SimpleChains has no activation $(layer["activation"]). Use the engine Lux."))
        TurboDense{haskey(layer, "bias")}(ACTIVATIONS[layer["activation"]], size(layer["weight"], 1))
    end
    chain = SimpleChain(static(size(first(layers)["weight"], 2)), dense...)
    return first(HVI.construct_ChainsApplicator(Xoshiro(0), chain, T))
end

end
