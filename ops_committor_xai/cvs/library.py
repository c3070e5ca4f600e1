"""CVs over library functions that OPS stores by name, and that are safe without ``trust``."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import mdtraj as md
import numpy as np
import openpathsampling as paths
from openpathsampling.engines.topology import MDTrajTopology

from ops_committor_xai.cvs.base import NoGradientError, PullBack
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.descriptor import DescriptorCV, prepare_kernel_inputs
from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.topologies import build_topology_from_dict
from ops_committor_xai.utils.formats import as_json_data

_GEOMETRIC = {
    "compute_distances": ("atom_pairs", "distance"),
    "compute_angles": ("angle_indices", "angle"),
    "compute_dihedrals": ("indices", "dihedral"),
}
"""The functions that need no topology: the keyword for their atoms, and the kind of column."""

ALLOWED_FUNCTIONS = frozenset(_GEOMETRIC) | {
    "acylindricity",
    "asphericity",
    "compute_center_of_geometry",
    "compute_center_of_mass",
    "compute_displacements",
    "compute_drid",
    "compute_gyration_tensor",
    "compute_inertia_tensor",
    "compute_rg",
    "density",
    "principal_moments",
    "shrake_rupley",
}
"""MDTraj's functions that turn a trajectory into an array, without side effects."""


class UnsupportedCallError(ValueError):
    """The keywords of a library call are not JSON data, or the function rejects them."""


def find_library_function(module: str, name: str) -> str | None:
    """Return ``mdtraj.<name>`` if `module` and `name` identify an allowed function, else None."""
    is_allowed = module.split(".")[0] == "mdtraj" and name in ALLOWED_FUNCTIONS
    return f"mdtraj.{name}" if is_allowed else None


class LibraryCV(DescriptorCV):
    """An `MDTrajFunctionCV` over an allowed function, represented as JSON data.

    Parameters
    ----------
    function : str
        Such as ``mdtraj.compute_dihedrals``.
    kwargs : dict
        The function's keywords: numbers, strings, lists and arrays.
    """

    def __init__(
        self, name: str, function: str, topology: TopologyLike, kwargs: dict[str, Any]
    ) -> None:
        topology = as_topology(topology)
        parameters: dict[str, Any] = {
            "function": function,
            "kwargs": _as_json_keywords(kwargs),
            "system": None,
        }
        keyword, kind = _GEOMETRIC.get(_require_allowed_name(function), ("", ""))
        if not kind:
            parameters["system"] = _as_json_keywords(MDTrajTopology(topology).to_dict())
        width = _measure_width(name, function, topology, parameters["kwargs"])
        atoms = parameters["kwargs"].get(keyword, [()] * width)
        columns = [
            Column(label, atoms=atoms[k], kind=kind)
            for k, label in enumerate(make_numbered_names(name, width))
        ]
        super().__init__(name, topology, columns, range(width), **parameters)

    @classmethod
    def from_ops(cls, cv: paths.CollectiveVariable) -> LibraryCV | None:
        """Convert an OPS CV, or return None unless it directly calls an allowed function."""
        if type(cv) is not paths.MDTrajFunctionCV:
            return None
        name = getattr(cv.f, "__name__", "")
        if name not in ALLOWED_FUNCTIONS or cv.f is not getattr(md, name):
            return None
        try:
            return cls(cv.name, f"mdtraj.{name}", cv.topology, cv.kwargs)
        except UnsupportedCallError:
            return None

    @cached_property
    def _topology(self) -> md.Topology | None:
        stored = self.parameters["system"]
        return stored and build_topology_from_dict(stored)

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The names of all columns, unless they are distances, angles or dihedrals."""
        return [] if self.columns[0].kind else self.names

    @property
    def uses_minimum_image(self) -> bool:
        """Whether the function applies any box that the frames have, as MDTraj does by default."""
        return bool(self.parameters["kwargs"].get("periodic", True))

    def differentiate(self, frames: Frames) -> tuple[np.ndarray, PullBack]:
        """Evaluate this package's kernels, which unlike MDTraj's are in double precision."""
        from ops_committor_xai.kernels import geometry

        if names := self.nondifferentiable_names:
            raise NoGradientError(names)
        self._check_system(frames)
        inputs = prepare_kernel_inputs(frames if self.uses_minimum_image else Frames(frames.xyz))
        atoms = self._validate_indices([column.atoms for column in self.columns])
        is_whole = np.zeros((len(atoms), atoms.shape[1] - 1), bool)
        arguments = (*inputs, atoms, is_whole, np.empty((0, 2), np.int64))
        if atoms.shape[1] < 4:
            is_distance = atoms.shape[1] == 2
            kernel = (
                geometry.compute_distance_terms if is_distance else geometry.compute_angle_terms
            )
            return kernel(*arguments, None, None), partial(kernel, *arguments)
        kernel = partial(geometry.compute_dihedral_terms, *arguments, np.ones(len(atoms), np.int64))
        sines, cosines = kernel(None, None).reshape(len(frames), -1, 2).transpose(2, 0, 1)

        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            # dθ = cos θ d(sin θ) - sin θ d(cos θ)
            pairs = np.stack([cotangents * cosines, -cotangents * sines], axis=2)
            kernel(np.ascontiguousarray(pairs.reshape(len(frames), -1)), gradient)

        return np.arctan2(sines, cosines), pull_back

    def _compute(self, frames: Frames) -> np.ndarray:
        self._check_system(frames)
        trajectory = Frames(frames.xyz, frames.box, self._topology).to_mdtraj()
        values = _call_function(self.parameters["function"], trajectory, self.parameters["kwargs"])
        return values.take(self.terms, axis=1)


def make_numbered_names(name: str, width: int) -> list[str]:
    """Return default column names: `name` for one column, otherwise ``name[0]`` and so on."""
    return [name] if width == 1 else [f"{name}[{k}]" for k in range(width)]


def _require_allowed_name(function: str) -> str:
    module, _, name = function.rpartition(".")
    if not find_library_function(module, name):
        raise ValueError(
            f"{function} is not among the functions that may be called by name: "
            f"MDTraj's {', '.join(sorted(ALLOWED_FUNCTIONS))}."
        )
    return name


def _call_function(function: str, trajectory: md.Trajectory, kwargs: dict[str, Any]) -> np.ndarray:
    arrays = {key: np.array(v) if isinstance(v, list) else v for key, v in kwargs.items()}
    values = getattr(md, _require_allowed_name(function))(trajectory, **arrays)
    return np.asarray(values, dtype=float).reshape(len(trajectory), -1)


def _measure_width(name: str, function: str, topology: md.Topology, kwargs: dict[str, Any]) -> int:
    """Return the number of values per frame, by calling `function` on a random frame."""
    size = topology.n_atoms ** (1 / 3)
    xyz = np.random.default_rng(0).uniform(0, size, (1, topology.n_atoms, 3))
    try:
        test_frame = Frames(xyz, size * np.eye(3)[None], topology).to_mdtraj()
        return _call_function(function, test_frame, kwargs).shape[1]
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise UnsupportedCallError(f"The CV {name!r} cannot call {function}: {error}") from error


def _as_json_keywords(value: dict[str, Any]) -> dict[str, Any]:
    try:
        return as_json_data(value)
    except (AttributeError, TypeError) as error:
        raise UnsupportedCallError(
            "kwargs must contain only numbers, strings, lists and arrays."
        ) from error
