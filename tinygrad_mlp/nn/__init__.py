"""The parts of a network: modules, layers, losses and initial weights."""
