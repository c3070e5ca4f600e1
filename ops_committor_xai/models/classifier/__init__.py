"""Supervised classification of frames into known states."""
