"""Several chains: HMC, and ensembles of fits."""
