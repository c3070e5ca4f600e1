"""Collecting committor shots, and path sampling guided by a model."""
