"""The hybrid model: parameters, network, process model, likelihood and problem."""
