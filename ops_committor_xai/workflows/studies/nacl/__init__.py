"""The NaCl ion pair in water."""
