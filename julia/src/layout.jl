names_of(parameters) = String[p["name"] for p in parameters]

"A list of names and values as a NamedTuple."
named_tuple(convert, list) = (; (Symbol(e["name"]) => convert(e["value"]) for e in list)...)

named_list(pairs) = Any[Record("name" => String(name), "value" => v) for (name, v) in pairs]

"Turn the first `n` axes around, so that `a[i, j]` is Python's `a[i, j]` again."
turned(a::AbstractArray, n=ndims(a)) = n < 2 ? a : permutedims(a, (n:-1:1..., (n + 1):ndims(a)...))

"Zeros in the shapes that `shapes` gives by name. An empty shape is one number."
function template(T, shapes)
    return (; (Symbol(name) => isempty(s) ? zero(T) : zeros(T, s...) for (name, s) in shapes)...)
end

"HVI.jl's `xP`, with all drivers of a site in one column, and the shape of each driver."
function driver_matrix(T, drivers, n_site)
    xP, shapes = Matrix{T}(undef, 0, n_site), Pair{String,Dims}[]
    for driver in drivers
        values = turned(driver["value"], ndims(driver["value"]) - 1)
        push!(shapes, driver["name"] => size(values)[1:(end - 1)])
        rows = reshape(values, :, size(values)[end])
        xP = vcat(xP, repeat(T.(rows), 1, n_site ÷ size(rows, 2)))
    end
    return xP, shapes
end

"The blocks of correlated parameters among `names`, as positions, in order."
function blocks_of(record, names)
    haskey(record, "cor_blocks") || return [collect(eachindex(names))]
    given = [findall(in(block), names) for block in record["cor_blocks"]]
    alone = [[k] for k in eachindex(names) if !any(block -> k in block, given)]
    return sort!(vcat(filter(!isempty, given), alone))
end

correlated_blocks(record, names) = filter(block -> length(block) > 1, blocks_of(record, names))

"The pairs of a block's positions, in the order of its correlation values."
pairs_in(block) = [(i, j) for j in block for i in block if i < j]

"Under variance scaling, which of the network's extra outputs belongs to each site parameter."
function factor_of(record)
    names = names_of(record["theta_M"])
    blocks = get(record["approximation"], "blocks", Any[names])
    blocks = vcat(blocks, Any[[name] for name in names if !any(block -> name in block, blocks)])
    return [findfirst(block -> name in block, blocks) for name in names]
end

"HVI.jl's `cor_ends` for the parameters `names`."
cor_ends_of(record, names) = isempty(names) ? [0] : last.(blocks_of(record, names))

"""
The correlation values that HVI.jl really uses. It finds a block's values from the counts of
that block and the one before, not from their running sum, which is right for one block only.
"""
function used_correlations(ρ, ends, warn)
    counts = [n * (n - 1) ÷ 2 for n in diff([0; ends])]
    count(>(0), counts) < 2 && return ρ
    used = [ρ[(before + 1):own] for (before, own) in zip([0; counts], counts)]
    works = length.(used) == counts
    warn("HVI.jl misindexes the correlation blocks cor_ends = $ends. " * (works ?
        "Later blocks reuse the values of an earlier one, and are exported as it uses them." :
        "It cannot sample with them. They are exported as stored."))
    return works ? reduce(vcat, used) : ρ
end
