"""The engine-specific parts of `Dynamics`."""
