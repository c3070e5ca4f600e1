"""Free energies, rates and mechanisms."""
