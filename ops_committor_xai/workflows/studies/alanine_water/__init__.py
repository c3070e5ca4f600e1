"""Alanine dipeptide in water."""
