"""Search for short formulas in named features, and their export as text and code."""
