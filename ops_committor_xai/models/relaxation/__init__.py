"""Committor models on CVs that are followed along a short noise-free trajectory from rest."""
