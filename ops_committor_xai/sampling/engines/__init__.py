"""Adapters for OpenMM, GROMACS and toy engines."""
