"""Description of a feature column: its name, explanation group and atoms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    """One input of a model. Every field is JSON data, so that model files can store it.

    Attributes
    ----------
    name : str
        Readable, and unique among a model's inputs.
    group : str
        Columns of one group are one player in an explanation: the sine and cosine of an angle,
        or the coordinates of a residue. By default the group is ``name``.
    family : str
        Groups of one family are ranked together: the dihedrals about one bond. By default the
        family is ``group``.
    shell : str
        An optional coarser grouping, such as all symmetry functions of one shell. By
        default the family.
    atoms : tuple of int
        Indices of the atoms that define the column, in the order of its formula if it has one.
    kind : str
        ``distance``, ``angle``, ``sin_dihedral`` or ``cos_dihedral`` where the column is exactly
        that function of ``atoms``, so that it can be exported to OpenMM and PLUMED.
    shared_scale : str
        Columns with the same nonempty label are divided by one common scale, not individually.
    resolution : float
        The absolute accuracy of the values. Variation below it is round-off, not signal.
    """

    name: str
    group: str = ""
    family: str = ""
    shell: str = ""
    atoms: tuple[int, ...] = ()
    kind: str = ""
    shared_scale: str = ""
    resolution: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", self.group or self.name)
        object.__setattr__(self, "family", self.family or self.group)
        object.__setattr__(self, "shell", self.shell or self.family)
        object.__setattr__(self, "atoms", tuple(int(atom) for atom in self.atoms))


def as_columns(names: Iterable[str | Column]) -> tuple[Column, ...]:
    """Convert names to columns, each in a separate group. Columns are returned unchanged."""
    return tuple(name if isinstance(name, Column) else Column(str(name)) for name in names)
