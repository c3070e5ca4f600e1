"""A learned coordinate outside this package: its gradient, an OpenMM force and PLUMED input."""
