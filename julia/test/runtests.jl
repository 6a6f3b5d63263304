# The part of HVIBridge that needs only the standard library. The extensions are tested from
# Python, in tests/julia_bridge.
using HVIBridge
using HVIBridge: Record, decode, encode
using Test

parameters(names...) = Any[Record("name" => name) for name in names]

small_record(; kind="mean", posterior=Record(), more...) = Record(
    "theta_P" => parameters("p"),
    "theta_M" => parameters("a", "b", "c", "d"),
    "pbm_covars" => Any[],
    "approximation" => Record("kind" => kind),
    "posterior" => posterior,
    "lacks" => Any[],
    (String(key) => value for (key, value) in more)...,
)

@testset "HVIBridge" begin
    @testset "arrays are little-endian, in the header's row-major shape" begin
        header = "a = {array = \"int16\", shape = [2, 3], offset = 1}\n"
        payload = UInt8[0xff, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 0, 1]
        content = [codeunits("HVIX 1 $(sizeof(header)) 13\n" * header); payload]
        @test decode(content)["a"] == Int16[1 4; 2 5; 3 256]
    end

    @testset "a round trip keeps types and bits" begin
        record = Record(
            "matrix" => Float32[1 NaN; -Inf -0.0], "flags" => [true, false], "one" => fill(0.1),
            "none" => zeros(0, 3), "text" => "\"ü\"\n\\", "list" => Any[0.1, Inf, Any["x"], Any[]],
            "tables" => Any[Record("value" => [1, 2]), Record("value" => Any[1, 2])],
        )
        back = read_exchange(write_exchange(joinpath(mktempdir(), "p.hvix"), record))
        @test isequal(back, record)
        @test all(typeof(back[key]) == typeof(record[key]) for key in keys(record))
        @test back["tables"][1]["value"] isa Vector{Int}
        @test !haskey(decode(encode(Record("absent" => nothing))), "absent")
    end

    @testset "bad files are explained, and a failed write keeps the old one" begin
        content = encode(Record("a" => [1.0]))
        @test_throws "is damaged" decode(content[1:(end - 1)])
        @test_throws "not an hvi exchange file" decode(UInt8[])
        @test_throws "not an hvi exchange file" decode(UInt8[0xff, 0xfe, 0x00])
        @test_throws "has format 3" decode([codeunits("HVIX 3"); content[7:end]])
        for (linear, version) in (Int[] => 1, [0] => 2)
            written = encode(Dict("scaling" => Dict("linear" => linear)))
            @test written[1:6] == codeunits("HVIX $version")
            @test decode(written)["scaling"]["linear"] == linear
        end
        folder = mktempdir()
        path = write_exchange(joinpath(folder, "p.hvix"), Record("a" => [1.0]))
        @test_throws "Cannot store" write_exchange(path, Record("a" => [1 // 2]))
        @test read(path) == content
        @test readdir(folder) == ["p.hvix"]
        @test_throws "Create its folder" write_exchange(joinpath(folder, "no", "p"), Record())
    end

    @testset "the network sees standardised covariates, then globals" begin
        layer = Record("weight" => [1.0 10.0], "bias" => [0.5], "activation" => "relu")
        record = small_record(; network=Any[layer], x_mean=[2.0], x_sd=[4.0], pbm_covars=["p"],
            posterior=Record("mu_P" => [0.1]))
        @test network_outputs(record, [6.0 NaN -98.0]) ≈ [2.5 1.5 0.0]
    end

    @testset "drivers keep Python's indices" begin
        W = reshape(1.0:12.0, 3, 2, 2)  # Python's (site, 2, 3)
        drivers = HVIBridge.named_list(["shared" => [7.0], "W" => W])
        xP, shapes = HVIBridge.driver_matrix(Float32, drivers, 2)
        @test shapes == ["shared" => (), "W" => (2, 3)]
        @test xP[:, 2] == [7, 7, 10, 8, 11, 9, 12]
    end

    @testset "what HVI.jl cannot hold is left out with a warning" begin
        coupled = small_record(posterior=Record("coupling" => [0.0 0.5]))
        plain = @test_logs (:warn, r"no longer move") restrict(coupled)
        @test !haskey(plain["posterior"], "coupling") && haskey(coupled["posterior"], "coupling")
        @test_logs (:warn, r"no longer move") restrict(coupled; drop=:coupling)
        @test_logs restrict(small_record(posterior=Record("coupling" => [0.0])); drop=:coupling)
        @test_logs restrict(small_record(kind="mean_scaling"); keep=[:variance_scaling])
        lacking = small_record(lacks=Any[Record("argument" => a) for a in ("penalty", "py", "likelihood_weight")])
        found = @test_logs (:warn, r"penalties") (:warn, r"likelihood weight") restrict(lacking)
        @test only(found["lacks"])["argument"] == "py"
        @test_logs (:warn, "Dropped the groups.") restrict(small_record(left_out=Any["the groups"]))
        @test_throws "drop can name only" restrict(coupled; drop=:everything)
    end

    @testset "streams lie one below the other" begin
        y_o = HVIBridge.named_list(["flux" => [1.0 2.0; 3.0 4.0], "level" => [5.0 6.0]])
        y_unc = HVIBridge.named_list(["level" => fill(-1.0), "flux" => [-2.0, -3.0]])
        @test HVIBridge.observations(Record("y_o" => y_o, "y_unc" => y_unc)) ==
            ([1 2; 3 4; 5 6], [-2 -2; -3 -3; -1 -1])
    end

    @testset "correlation blocks" begin
        names = ["a", "b", "c", "d"]
        @test HVIBridge.cor_ends_of(small_record(), names) == [4]
        @test HVIBridge.cor_ends_of(small_record(cor_blocks=[["c", "b"]]), names) == [1, 3, 4]
        apart = small_record(cor_blocks=[["b", "d"]], posterior=Record("rho_P" => zeros(0), "rho_M" => [0.3]))
        joined = @test_logs (:warn, r"one block with zeros") restrict(apart)
        @test joined["cor_blocks"] == [["b", "c", "d"]]
        @test joined["posterior"]["rho_M"] == [0, 0.3, 0]
        notes = String[]
        used(ρ, ends) = HVIBridge.used_correlations(ρ, ends, note -> push!(notes, note))
        @test used([0.1], [1, 3]) == [0.1] && isempty(notes)
        @test used([0.1, 0.2], [2, 3, 5]) == [0.1, 0.1]
        @test used([0.1, 0.2], [2, 4]) == [0.1, 0.2] && length(notes) == 2
    end

    @testset "without HVI.jl, the error says what to load" begin
        @test_throws "using HybridVariationalInference" save_problem(tempname(), nothing)
        @test_throws "using HybridVariationalInference" HVIBridge.to_problem(Record(); f=sin)
    end
end
