"""Rates and free energies from path sampling."""
