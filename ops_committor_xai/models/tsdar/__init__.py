"""TS-DAR: metastable states and transition states from unbiased trajectories."""
