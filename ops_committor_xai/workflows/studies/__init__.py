"""Three published reactions in water: how each is simulated, its data, and its report."""
