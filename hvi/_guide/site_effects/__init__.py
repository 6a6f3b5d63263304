"""Site effects: sites that scatter around the network, with a population that is learned."""
