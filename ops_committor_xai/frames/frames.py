"""Configurations as NumPy arrays, with conversions to and from OPS and MDTraj."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import mdtraj as md
import numpy as np
import openpathsampling as paths
from numpy.typing import ArrayLike
from openmm import System, unit
from openpathsampling.engines import ExternalEngine
from openpathsampling.engines import openmm as ops_openmm
from openpathsampling.engines.external_snapshots import ExternalMDSnapshot, InternalizedMDSnapshot
from openpathsampling.engines.openmm.tools import TopologyEngine
from openpathsampling.engines.topology import MDTrajTopology
from openpathsampling.engines.toy import Snapshot as ToySnapshot

from ops_committor_xai.frames.boxes import as_trajectory, compute_box_vectors
from ops_committor_xai.frames.proxies import read_proxies
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.units import strip_units

ATOMS_PER_CHUNK = 1_000_000
"""Maximum number of atom positions in a chunk, summed over its frames."""

type FrameIndex = int | np.integer | slice | Sequence[int] | np.ndarray
"""A frame index, a slice, an array of indices or a Boolean mask."""


@dataclass(frozen=True, eq=False, repr=False)
class Frames:
    """Configurations of one system.

    Attributes
    ----------
    xyz : array (frames, atoms, dimensions)
        In nm. The toy engine has one atom, with any number of dimensions.
    box : array (frames, 3, 3) or None
        Each frame's box vectors as rows, in nm. All zeros means that a frame has no box.
    topology : mdtraj.Topology, an OPS toy topology, or None
    is_periodic : bool or None
        Whether the dynamics used periodic boundaries, or None if that is unknown. OpenMM gives
        even a nonperiodic system a box.
    has_units : bool
        Whether the engine's snapshots hold OpenMM quantities. GROMACS's hold plain arrays.
    snapshots : list or None
        The snapshots that these frames were made from, if any. User-defined CVs are called on
        them, which gives those CVs access to cached values and velocities.
    """

    xyz: np.ndarray
    box: np.ndarray | None = None
    topology: Any = None
    is_periodic: bool | None = None
    has_units: bool = True
    snapshots: list[paths.BaseSnapshot] | None = field(default=None, init=False)
    is_lazy: ClassVar[bool] = False

    def __post_init__(self) -> None:
        xyz = np.asarray(self.xyz)
        if xyz.dtype != np.float32:
            xyz = xyz.astype(np.float64, copy=False)
        if xyz.ndim != 3:
            raise ValueError(
                f"xyz must have the shape (frames, atoms, dimensions), got {xyz.shape}."
            )
        box = None if self.box is None else np.asarray(self.box)
        if box is not None and box.shape != (len(xyz), 3, 3):
            raise ValueError(f"box must have the shape ({len(xyz)}, 3, 3), not {box.shape}.")
        object.__setattr__(self, "xyz", xyz)
        object.__setattr__(self, "box", box)
        object.__setattr__(self, "topology", getattr(self.topology, "mdtraj", self.topology))

    def __len__(self) -> int:
        return len(self.xyz)

    def __getitem__(self, index: FrameIndex) -> Frames:
        if isinstance(index, int | np.integer):
            index = [int(index)]
        box = None if self.box is None else self.box[index]
        part = Frames(self.xyz[index], box, self.topology, self.is_periodic, self.has_units)
        if self.snapshots is None:
            return part
        return part._attach_snapshots([self.snapshots[row] for row in np.arange(len(self))[index]])

    def __reduce__(self) -> tuple[object, ...]:
        # Snapshots are omitted, because they reference their engine and storage.
        return Frames, (self.xyz, *self.get_attributes().values())

    def __repr__(self) -> str:
        box = "not periodic" if self.box is None or self.is_periodic is False else "periodic"
        return f"<Frames: {len(self)} frames of {self.n_atoms} atoms, {box}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``xyz``. Unlike ``xyz.shape``, it reads no coordinates from disk."""
        return self.xyz.shape

    @property
    def n_atoms(self) -> int:
        return self.shape[1]

    def get_attributes(self) -> dict[str, Any]:
        """Return the constructor's arguments other than ``xyz``."""
        return {key: getattr(self, key) for key in ("box", "topology", "is_periodic", "has_units")}

    def replace(self, **changes: Any) -> Frames:
        """Return the same coordinates with another ``box``, ``topology`` or ``is_periodic``."""
        return replace(self, **changes)

    @classmethod
    def concatenate(cls, parts: Iterable[Frames]) -> Frames:
        """Concatenate frames of the same system, in order. Those on disk stay on disk."""
        parts = list(parts)
        parts = [part for part in parts if len(part)] or parts[:1]
        shapes = {part.shape[1:] for part in parts}
        if len(shapes) != 1:
            raise IncompatibleDataError(
                "Only frames of one system can be concatenated, but these have the shapes (atoms, "
                f"dimensions) {sorted(shapes)}."
            )
        box = None
        if any(part.box is not None for part in parts):
            box = np.concatenate([part.get_box_or_zeros() for part in parts])
        topology = next((part.topology for part in parts if part.topology is not None), None)
        periodicities = {part.is_periodic for part in parts} - {None}
        is_periodic = periodicities.pop() if len(periodicities) == 1 else None
        result_type = next((type(part) for part in parts if part.is_lazy), Frames)
        return result_type._join_parts(
            parts, box=box, topology=topology, is_periodic=is_periodic, has_units=parts[0].has_units
        )

    @classmethod
    def _join_parts(cls, parts: Sequence[Frames], **attributes: Any) -> Frames:
        return cls(np.concatenate([part.xyz for part in parts]), **attributes)

    def get_box_or_zeros(self) -> np.ndarray:
        """Return the box vectors, or zeros if there is no box."""
        return np.zeros((len(self), 3, 3)) if self.box is None else self.box

    def compute_fingerprints(self) -> list[str]:
        """Compute a hash of each frame's coordinates, at the precision that files store."""
        # Files store single precision. Adding zero turns -0.0 into 0.0.
        rounded_chunks = (
            np.add(part.xyz, 0, dtype=np.float32, order="C") for part in iter_chunks(self)
        )
        return [
            hashlib.blake2b(x, digest_size=12).hexdigest() for part in rounded_chunks for x in part
        ]

    def to_mdtraj(self) -> md.Trajectory:
        """Return a copy as an MDTraj trajectory."""
        if self.shape[2] != 3:
            raise ValueError(
                f"MDTraj requires 3 dimensions, but these frames have {self.shape[2]}."
            )
        topology = self.topology if isinstance(self.topology, md.Topology) else None
        return as_trajectory(self.xyz, self.box, topology)

    def to_snapshots(
        self, engine: paths.engines.DynamicsEngine | None = None
    ) -> list[paths.BaseSnapshot]:
        """Create OPS snapshots with zero velocities, attached to `engine` if it is not None."""
        xyz = self.xyz.astype(np.float64)
        if self.n_atoms == 1 and not isinstance(self.topology, md.Topology):
            return [
                ToySnapshot(coordinates=x, velocities=np.zeros_like(x), engine=engine) for x in xyz
            ]
        is_external = isinstance(engine, ExternalEngine) or (engine is None and not self.has_units)
        if engine is None and isinstance(self.topology, md.Topology):
            engine = TopologyEngine(MDTrajTopology(self.topology))
        if is_external:
            return [
                InternalizedMDSnapshot(
                    coordinates=x, velocities=np.zeros_like(x), box_vectors=box, engine=engine
                )
                for x, box in zip(xyz, self.get_box_or_zeros().astype(np.float64), strict=True)
            ]
        zero_kinetics = ops_openmm.Snapshot.KineticContainer(
            unit.Quantity(np.zeros(xyz.shape[1:]), unit.nanometer / unit.picosecond), engine
        )
        return [
            ops_openmm.Snapshot.construct(
                coordinates=unit.Quantity(x, unit.nanometer),
                box_vectors=unit.Quantity(box, unit.nanometer) if box.any() else None,
                kinetics=zero_kinetics,
                engine=engine,
            )
            for x, box in zip(xyz, self.get_box_or_zeros().astype(np.float64), strict=True)
        ]

    def _attach_snapshots(self, snapshots: list[paths.BaseSnapshot]) -> Frames:
        object.__setattr__(self, "snapshots", snapshots)
        return self


type FramesLike = (
    Frames | md.Trajectory | paths.Trajectory | paths.BaseSnapshot | Sequence[paths.BaseSnapshot]
)
"""An MDTraj or OPS trajectory, a snapshot, a list of snapshots, or `Frames`."""


def is_frames(x: object) -> bool:
    """Return whether `as_frames` accepts `x`. Arrays and tables of features are not frames."""
    if isinstance(x, Frames | md.Trajectory | paths.BaseSnapshot | paths.Trajectory):
        return True
    return isinstance(x, list | tuple) and all(isinstance(s, paths.BaseSnapshot) for s in x)


def as_frames(x: FramesLike) -> Frames:
    """Convert a snapshot, a list of snapshots, or an OPS or MDTraj trajectory to `Frames`."""
    if isinstance(x, Frames):
        return x
    if isinstance(x, md.Trajectory):
        return Frames(x.xyz, compute_box_vectors(x), x.topology)
    return _convert_snapshots(_as_snapshot_list(x))


def iter_chunks(x: FramesLike, size: int | None = None) -> Iterator[Frames]:
    """Yield `Frames` of at most `size` frames, without loading a stored trajectory at once."""
    if isinstance(x, Frames | md.Trajectory):
        frames = as_frames(x)
        size = size or get_chunk_size(frames.n_atoms)
        for start in range(0, len(frames), size):
            yield frames if len(frames) <= size else frames[start : start + size]
    elif snapshots := _as_snapshot_list(x):
        size = size or (
            get_chunk_size(_convert_snapshots(snapshots[:1]).n_atoms) if snapshots[1:2] else 1
        )
        for start in range(0, len(snapshots), size):
            yield _convert_snapshots(snapshots[start : start + size])


def count_frames(x: FramesLike) -> int:
    """Return the length of ``as_frames(x)`` without reading coordinates."""
    return len(x if isinstance(x, Frames | md.Trajectory) else _as_snapshot_list(x))


def get_chunk_size(n_atoms: int) -> int:
    """Return the number of frames per chunk for a system of `n_atoms` atoms."""
    return min(max(ATOMS_PER_CHUNK // max(n_atoms, 1), 1), 10_000)


def _as_snapshot_list(x: FramesLike) -> list[paths.BaseSnapshot]:
    if isinstance(x, paths.BaseSnapshot):
        return [x]
    if isinstance(x, paths.Trajectory):
        return x.as_proxies()
    if not (isinstance(x, Sequence) and is_frames(x)):
        raise TypeError(
            "Expected frames (a snapshot, a list of snapshots, or an OPS or MDTraj trajectory), "
            f"not {type(x).__name__}."
        )
    return list(x)


def _convert_snapshots(snapshots: Sequence[paths.BaseSnapshot]) -> Frames:
    if not snapshots:
        return Frames(np.empty((0, 0, 3)))
    xyz, box, engine = read_proxies(snapshots) or _read_snapshots(snapshots)
    system = getattr(engine, "system", None)
    is_periodic = system.usesPeriodicBoundaryConditions() if isinstance(system, System) else None
    has_units = not isinstance(snapshots[0], ExternalMDSnapshot | InternalizedMDSnapshot)
    topology = getattr(engine, "topology", None)
    frames = Frames(xyz, box if box.any() else None, topology, is_periodic, has_units)
    return frames._attach_snapshots(list(snapshots))


def _read_snapshots(
    snapshots: Sequence[paths.BaseSnapshot],
) -> tuple[np.ndarray, np.ndarray, paths.engines.DynamicsEngine | None]:
    # An OpenMM snapshot's `coordinates` and `box_vectors` properties copy their array three times.
    containers = [getattr(snapshot, "statics", snapshot) for snapshot in snapshots]
    coordinates = [np.atleast_2d(_convert_to_nm(container.coordinates)) for container in containers]
    if len({x.shape for x in coordinates}) > 1:
        raise IncompatibleDataError(
            "The snapshots differ in their number of atoms. Pass snapshots of one system."
        )
    return np.array(coordinates), np.array(list(map(_read_box, containers))), snapshots[0].engine


def _read_box(container: object) -> np.ndarray:
    box = getattr(container, "box_vectors", None)
    if isinstance(box, list | tuple):
        box = [strip_units(vector) for vector in box]
    return np.zeros((3, 3)) if box is None else _convert_to_nm(box)


def _convert_to_nm(length: unit.Quantity | ArrayLike) -> np.ndarray:
    if isinstance(length, unit.Quantity) and length.unit == unit.nanometer:
        return np.asarray(length._value)
    return np.asarray(strip_units(length))
