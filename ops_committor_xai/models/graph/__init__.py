"""Committor models that learn from the atoms around the reaction, without descriptors."""
