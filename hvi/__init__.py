"""Hybrid variational inference in JAX."""
