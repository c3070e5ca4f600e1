"""Numba kernels on arrays, without any dependency on OPS or torch.

A kernel with the parameters ``cotangents`` and ``gradient`` also computes its vector-Jacobian
product: it adds Σ cotangent × ∂value/∂xyz to ``gradient``. If both are None, numba compiles a
version without that code.
"""
