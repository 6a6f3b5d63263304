"A value that the exchange format cannot hold."
struct Unknown <: Exception
    what::String
end

short_name(value) = string(value isa Function ? value : nameof(typeof(value)))

const BY_LOC_AND_SCALE = (; Normal, LogNormal, LogitNormal, Cauchy, Laplace, Logistic, Gumbel)

function build_prior(T, record)
    family = record["family"]
    p(name) = T(record[name])
    bound(name) = isfinite(record[name]) ? p(name) : nothing
    if haskey(BY_LOC_AND_SCALE, Symbol(family))
        return BY_LOC_AND_SCALE[Symbol(family)](p("loc"), p("scale"))
    elseif family in ("TruncatedNormal", "TruncatedCauchy")
        base = (family == "TruncatedNormal" ? Normal : Cauchy)(p("loc"), p("scale"))
        return truncated(base, bound("low"), bound("high"))
    end
    family == "HalfNormal" && return truncated(Normal(zero(T), p("scale")); lower=zero(T))
    family == "HalfCauchy" && return truncated(Cauchy(zero(T), p("scale")); lower=zero(T))
    family == "Uniform" && return Uniform(p("low"), p("high"))
    family == "Beta" && return Beta(p("concentration1"), p("concentration0"))
    family == "Exponential" && return Exponential(inv(p("rate")))
    family == "Gamma" && return Gamma(p("concentration"), inv(p("rate")))
    family == "InverseGamma" && return InverseGamma(p("concentration"), p("rate"))
    family == "Weibull" && return Weibull(p("concentration"), p("scale"))
    family == "StudentT" && return p("loc") + p("scale") * TDist(p("df"))
    throw(ArgumentError("The prior family $family is unknown. Update HVIBridge."))
end

family(name; values...) = Record("family" => String(name), (String(k) => v for (k, v) in values)...)

prior_record(d) = throw(Unknown(d === nothing ? "no prior" : "the prior $(short_name(d))"))
function prior_record(d::Union{BY_LOC_AND_SCALE...})
    return family(nameof(typeof(d)); loc=params(d)[1], scale=params(d)[2])
end
prior_record(d::Uniform) = family(:Uniform; low=minimum(d), high=maximum(d))
prior_record(d::Beta) = family(:Beta; concentration1=params(d)[1], concentration0=params(d)[2])
prior_record(d::Exponential) = family(:Exponential; rate=rate(d))
prior_record(d::Gamma) = family(:Gamma; concentration=shape(d), rate=rate(d))
prior_record(d::InverseGamma) = family(:InverseGamma; concentration=shape(d), rate=scale(d))
prior_record(d::Weibull) = family(:Weibull; concentration=shape(d), scale=scale(d))
prior_record(d::TDist) = family(:StudentT; df=dof(d), loc=0.0, scale=1.0)
function prior_record(d::Distributions.AffineDistribution{<:Real,Continuous,<:TDist})
    return family(:StudentT; df=dof(d.ρ), loc=d.μ, scale=abs(d.σ))
end
function prior_record(d::Truncated{<:Union{Normal,Cauchy}})
    base = prior_record(d.untruncated)
    name = "Truncated" * base["family"]
    return merge(base, family(name; low=minimum(d), high=maximum(d)))
end

function build_transform(T, record)
    kinds = Dict("identity" => identity, "exp" => HVI.Exp(), "logistic" => HVI.Logistic())
    found = kinds[record["kind"]]
    record["scale"] == 1 || (found = Bijectors.Scale(T(record["scale"])) ∘ found)
    record["loc"] == 0 || (found = Bijectors.Shift(T(record["loc"])) ∘ found)
    return found
end

"Whether a transform reaches values below zero."
function reaches_negative(record)
    record["kind"] == "identity" && return true
    far = record["loc"] + record["scale"] * (record["kind"] == "exp" ? Inf : 1)
    return min(record["loc"], far) < 0
end

transform(kind, loc=0.0, scale=1.0) = Record("kind" => kind, "loc" => loc, "scale" => scale)

transform_record(b) = throw(Unknown("the transform $(short_name(b))"))
transform_record(::typeof(identity)) = transform("identity")
transform_record(::Union{HVI.Exp,typeof(exp)}) = transform("exp")
transform_record(::Union{HVI.Logistic,typeof(HVI.logistic)}) = transform("logistic")
transform_record(b::Base.Fix1{typeof(broadcast)}) = transform_record(b.x)
transform_record(b::Bijectors.Shift{<:Real}) = transform("identity", b.a)
transform_record(b::Bijectors.Scale{<:Real}) = transform("identity", 0.0, b.a)
function transform_record(b::Bijectors.Inverse{<:Bijectors.Logit{<:Real,<:Real}})
    return transform("logistic", b.orig.a, b.orig.b - b.orig.a)
end
function transform_record(b::ComposedFunction)
    outer, inner = transform_record(b.outer), transform_record(b.inner)
    inner == transform("identity") && return outer
    outer["kind"] == "identity" || throw(Unknown("the transform $b"))
    loc = outer["loc"] + outer["scale"] * inner["loc"]
    return transform(inner["kind"], loc, outer["scale"] * inner["scale"])
end
