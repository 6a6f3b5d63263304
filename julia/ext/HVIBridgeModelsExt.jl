"Process models written for HVI.jl, as hvi's `HostModel` calls them, and arrays with named axes."
module HVIBridgeModelsExt

using ComponentArrays: ComponentArrays, Axis, ComponentArray, ComponentVector, FlatAxis
using ComponentArrays: getaxes, getdata
using ForwardDiff: ForwardDiff
using HVIBridge: HVIBridge, template
using Zygote: Zygote

axis_of(shapes) = isempty(shapes) ? FlatAxis() : only(getaxes(ComponentVector(template(Float64, shapes))))

"""
A process model with the axes of its arguments. `call(θ, x)` maps the columns of many sites to
two matrices if `whole`, and else one site's vectors to two vectors: `y` and `extra`.
"""
struct BoundModel{F}
    call::F
    whole::Bool
    reverse::Bool
end

numbers(y::Number) = [y]
numbers(y::AbstractArray) = getdata(y)
numbers(y) = throw(ArgumentError("The model returned a $(typeof(y)). Return an array, or (y, extra)."))

"What a model returned, as `(y, extra)`. Without a second part, `extra` has no rows."
as_pair(y) = (a = numbers(y); (a, zeros(0, size(a)[2:end]...)))
function as_pair(pair::Union{Tuple,NamedTuple})
    length(pair) == 2 || numbers(pair)
    return pair[2] === nothing || isempty(pair[2]) ? as_pair(pair[1]) : (numbers(pair[1]), numbers(pair[2]))
end

as_vectors(result) = map(vec, as_pair(result))

by_row(θ, axis) = ComponentArray(permutedims(θ), FlatAxis(), axis)
by_column(x, axis) = ComponentArray(x, axis, FlatAxis())

"`θ_shapes` and `x_shapes` pair names with shapes. The first `n_M` parameters vary by site."
function HVIBridge.bind_model(f, form, reverse, θ_shapes, x_shapes, n_M)
    θ_axis, x_axis = axis_of(θ_shapes), axis_of(x_shapes)
    if form == "site"
        site = (θ, x) -> as_vectors(f(ComponentArray(θ, θ_axis), ComponentArray(x, x_axis)))
        return BoundModel(site, false, reverse)
    elseif form == "population"
        many = (θ, x) -> as_pair(f(by_row(θ, θ_axis), by_column(x, x_axis)))
        reverse && return BoundModel(many, true, true)
        # In forward mode, the cost of a population would grow with the square of its size.
        return BoundModel((θ, x) -> map(vec, many(reshape(θ, :, 1), reshape(x, :, 1))), false, false)
    end
    # Each column has its own draw of the globals, so each is a population of one.
    M_axis, P_axis = axis_of(θ_shapes[1:n_M]), axis_of(θ_shapes[(n_M + 1):end])
    return BoundModel(false, reverse) do θ, x
        θM, θP = by_row(reshape(θ[1:n_M], :, 1), M_axis), ComponentArray(θ[(n_M + 1):end], P_axis)
        as_vectors(f(θM, θP, by_column(reshape(x, :, 1), x_axis)))
    end
end

"`y` and `extra`, each with one column a site."
function HVIBridge.model_values(model::BoundModel, θ, x)
    θ, x = Matrix{Float64}(θ), Matrix{Float64}(x)
    model.whole && return map(Matrix{Float64}, model.call(θ, x))
    pairs = [model.call(θ[:, i], x[:, i]) for i in axes(θ, 2)]
    return map(part -> Matrix{Float64}(stack(map(part, pairs))), (first, last))
end

"An `extra` that the loss does not use stays out, since its slopes need not be finite."
function gradient(model, θ, x, ȳ, ē)
    function total(t)
        y, extra = model.call(t, x)
        return iszero(ē) ? sum(ȳ .* y) : sum(ȳ .* y) + sum(ē .* extra)
    end
    model.reverse || return ForwardDiff.gradient(total, θ)
    return something(only(Zygote.gradient(total, θ)), zero(θ))
end

"The gradient of `sum(ȳ .* y) + sum(ē .* extra)`, parameter × site."
function HVIBridge.model_pullback(model::BoundModel, θ, x, ȳ, ē)
    θ, x, ȳ, ē = map(Matrix{Float64}, (θ, x, ȳ, ē))
    model.whole && return Matrix{Float64}(gradient(model, θ, x, ȳ, ē))
    θ̄ = similar(θ)
    for i in axes(θ, 2)
        θ̄[:, i] = gradient(model, θ[:, i], x[:, i], ȳ[:, i], ē[:, i])
    end
    return θ̄
end

"A copy of `data` whose axes have `labels`. An axis with none is flat."
function HVIBridge.component_array(data, labels)
    named = (isempty(names) ? FlatAxis() : Axis(Tuple(Symbol.(names))) for names in labels)
    return ComponentArray(Array(data), named...)
end

"The numbers of `array` on the CPU, and a label for each entry of each named axis."
function HVIBridge.axis_labels(array::AbstractArray)
    array isa ComponentArray || return Array(array), [String[] for _ in 1:ndims(array)]
    labels = map(getaxes(array), size(array)) do axis, n
        axis isa Axis && !isempty(keys(axis)) ?
            String.(ComponentArrays.labels(ComponentArray(zeros(n), axis))) : String[]
    end
    return Array(getdata(array)), collect(labels)
end

end
