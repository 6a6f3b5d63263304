"""Device movers, meshes, hosts and threads."""
