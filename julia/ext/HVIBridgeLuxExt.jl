module HVIBridgeLuxExt

using HVIBridge: HVIBridge
using HybridVariationalInference: HybridVariationalInference as HVI
using Lux: Lux
using Random: Xoshiro

activation(name) = name == "logistic" ? HVI.logistic : getproperty(Lux, Symbol(name))

function HVIBridge.dense_applicator(::Val{:Lux}, T, layers)
    dense = map(layers) do layer
        n_out, n_in = size(layer["weight"])
        Lux.Dense(n_in => n_out, activation(layer["activation"]); use_bias=haskey(layer, "bias"))
    end
    return first(HVI.construct_ChainsApplicator(Xoshiro(0), Lux.Chain(dense...), T; device=identity))
end

end
