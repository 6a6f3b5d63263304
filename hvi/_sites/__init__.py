"""The work at one site: its factor, the search for its mode, and a visit."""
