"""Shooting from chosen configurations to measure their committor."""
