"""The approximate posterior: its latents, their families, and the approximations."""
