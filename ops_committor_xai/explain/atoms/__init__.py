"""Explanations by atom, from the gradient of q by the coordinates."""
