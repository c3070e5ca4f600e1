"""Umbrella windows in OpenMM: equilibrium samples across a barrier."""
