logistic(x) = inv(1 + exp(-x))

const ACTIVATIONS = Dict{String,Function}(
    "identity" => identity,
    "tanh" => tanh,
    "logistic" => logistic,
    "relu" => x -> max(x, zero(x)),
    "softplus" => x -> max(x, zero(x)) + log1p(exp(-abs(x))),
    "swish" => x -> x * logistic(x),
    "gelu" => x -> x * logistic(sqrt(8 / π) * (x + 0.044715 * x^3)),
    "elu" => x -> x > 0 ? x : expm1(x),
    "leakyrelu" => x -> max(x, x / 100),
)

"Centre and scale covariates in Float64, as hvi does. A missing one becomes the mean."
standardized(x, mean, sd) = ifelse(isnan(x), zero(x), oftype(x, (x - mean) / sd))

"The training covariates, covariate × site. There may be no rows."
covariates(data) = get(() -> zeros(0, length_of(data["site_ids"])), data, "xM")

length_of(ids::AbstractArray) = length(ids)
length_of(ids::AbstractDict) = length(ids["text"])

"""
    network_outputs(record, xM = the training covariates) -> Matrix{Float64}

The outputs of the network before their scaling, output × site. `xM` is covariate × site, in
raw units. Globals in `pbm_covars` are at their posterior means.
"""
function network_outputs(record::AbstractDict, xM::AbstractMatrix=covariates(record["train_data"]))
    haskey(record, "network") ||
        throw(ArgumentError("The record has no network. In Python, use an hvi.MLP for g."))
    x = Float64.(xM)
    haskey(record, "x_mean") && (x = standardized.(x, record["x_mean"], record["x_sd"]))
    for name in record["pbm_covars"]
        k = findfirst(p -> p["name"] == name, record["theta_P"])
        x = vcat(x, fill(record["posterior"]["mu_P"][k], 1, size(x, 2)))
    end
    for layer in record["network"]
        x = ACTIVATIONS[layer["activation"]].(layer["weight"] * x .+ get(layer, "bias", 0))
    end
    return x
end

"All weights in the order of SimpleChains, Lux and Flux: each matrix, then its bias."
function flat_weights(T, layers)
    parts = [vec(l[part]) for l in layers for part in ("weight", "bias") if haskey(l, part)]
    return Vector{T}(reduce(vcat, parts))
end
