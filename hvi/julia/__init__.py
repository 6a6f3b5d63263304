"""Interoperability with HybridVariationalInference.jl."""
