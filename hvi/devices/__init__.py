"""Device movers, meshes and labelled arrays."""
