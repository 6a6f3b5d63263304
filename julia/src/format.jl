const FORMAT_VERSION = 2

const NUMBERS = Dict(
    lowercase(string(T)) => T for T in
    (Bool, Float16, Float32, Float64, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64)
)

"Replace each array of numbers by a table that points into `payload`. Lists are `Vector{Any}`."
stored(value, payload) = value
stored(value::Symbol, payload) = String(value)
stored(value::AbstractFloat, payload) = Float64(value)
stored(list::Union{AbstractVector,Tuple}, payload) = Any[stored(x, payload) for x in list]
stored(array::AbstractVector{<:Real}, payload) = stored_array(array, payload)
stored(array::AbstractArray{<:Real}, payload) = stored_array(array, payload)

function stored(table::AbstractDict, payload)
    present = sort!([key for (key, value) in table if value !== nothing])
    return Record(key => stored(table[key], payload) for key in present)
end

function stored_array(array, payload)
    kind = lowercase(string(eltype(array)))
    haskey(NUMBERS, kind) ||
        throw(ArgumentError("Cannot store an array of $(eltype(array)). Convert it to Float64."))
    entry = Record(
        "array" => kind, "shape" => Int[reverse(size(array))...], "offset" => position(payload)
    )
    write(payload, map!(htol, Array{eltype(array)}(undef, size(array)), array))
    return entry
end

"The bytes of a file that holds `record`."
function encode(record::AbstractDict)
    payload, file = IOBuffer(), IOBuffer()
    header = sprint(io -> TOML.print(io, stored(record, payload); sorted=true))
    linear = get(get(record, "scaling", Record()), "linear", nothing)
    version = isempty(something(linear, ())) ? 1 : 2  # 1's readers would ignore it
    print(file, "HVIX $version $(sizeof(header)) $(position(payload))\n", header)
    write(file, take!(payload))
    return take!(file)
end

loaded(value, payload) = value
loaded(list::AbstractVector, payload) = Any[loaded(x, payload) for x in list]

function loaded(table::AbstractDict, payload)
    haskey(table, "array") || return Record(k => loaded(v, payload) for (k, v) in table)
    T, shape = NUMBERS[table["array"]], Int[reverse(table["shape"])...]
    bytes = payload[table["offset"] .+ (1:(sizeof(T) * prod(shape)))]
    return map!(ltoh, Array{T}(undef, shape...), reshape(reinterpret(T, bytes), shape...))
end

"The record in `content`. Messages call it `source`."
function decode(content::AbstractVector{UInt8}, source="The content")
    start = String(content[1:min(end, 64)])
    line = match(r"^HVIX (\d{1,9}) (\d{1,18}) (\d{1,18})$", first(split(start, '\n')))
    line === nothing && throw(ArgumentError(
        "$source is not an hvi exchange file. Write one with hvi.julia.save_exchange."))
    version, n_header, n_payload = parse.(Int, line.captures)
    1 <= version <= FORMAT_VERSION || throw(ArgumentError(
        "$source has format $version, and this HVIBridge reads 1 to $FORMAT_VERSION. Update it."))
    body = @view content[(sizeof(line.match) + 2):end]
    try
        length(body) == n_header + n_payload ||
            error("it has $(length(body)) of $(n_header + n_payload) bytes")
        return loaded(TOML.parse(String(body[1:n_header])), @view body[(n_header + 1):end])
    catch cause
        reason = first(split(sprint(showerror, cause), '\n'))
        throw(ArgumentError("$source is damaged ($reason). Write or copy it again."))
    end
end

"""
    read_exchange(path) -> Dict{String,Any}

Read a file that `hvi.julia.save_exchange` wrote. Arrays have Python's axes reversed, so
`record["train_data"]["xM"]` is covariate × site.
"""
read_exchange(path::AbstractString) = decode(read(path), repr(path))

"""
    write_exchange(path, record)

Write a file for `hvi.julia.load_exchange`. An earlier file is replaced only by a complete one.
"""
function write_exchange(path::AbstractString, record::AbstractDict)
    content, folder = encode(record), dirname(abspath(path))
    isdir(folder) || throw(ArgumentError("Cannot write $(repr(path)). Create its folder first."))
    isdir(path) && throw(ArgumentError("Cannot write $(repr(path)): it is a folder."))
    partial = tempname(folder; cleanup=false)
    try
        write(partial, content)
        Base.Filesystem.rename(partial, path)
    finally
        rm(partial; force=true)
    end
    return path
end
