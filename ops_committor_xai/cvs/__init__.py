"""OPS collective variables over the kernels, and sets of them as features."""
