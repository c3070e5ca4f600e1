"""Attributions, relevance, reliability and formulas, for every kind of model."""
