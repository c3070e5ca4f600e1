"""The 3-D view of an analysis."""
