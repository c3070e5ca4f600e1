"""OPS files read as plain data, without OPS's storage classes and without running their code."""
