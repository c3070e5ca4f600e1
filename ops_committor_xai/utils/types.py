"""Type aliases that all packages share."""

import os

from openmm import unit

type FilePath = str | os.PathLike[str]
"""The path of a file or directory."""

type QuantityLike = float | unit.Quantity
"""A number in nm, ps, radians, kJ/mol or K, or an OpenMM quantity."""
