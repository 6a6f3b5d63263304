"""The parts of a hybrid model: parameters, network, process and likelihood."""
