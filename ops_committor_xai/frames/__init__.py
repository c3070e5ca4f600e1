"""Coordinates, boxes, topologies and atom selections."""
