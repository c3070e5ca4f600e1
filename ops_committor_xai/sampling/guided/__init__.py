"""Shooting that a committor model guides, and that trains the model as it goes."""
