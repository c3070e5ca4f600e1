"""Base classes of the descriptors: CVs that are defined and stored as JSON data."""

from __future__ import annotations

import dataclasses
import difflib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import mdtraj as md
import numpy as np
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.base import FramesCV, NoGradientError, PullBack
from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.frames.composition import get_element_initials
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.frames.vacuum import VacuumDetector
from ops_committor_xai.utils.exceptions import CorruptFileError, IncompatibleDataError
from ops_committor_xai.utils.formats import require_version, to_json, wrap_definition_errors
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units

FORMAT_VERSION = 2


class DescriptorCV(FramesCV):
    """A CV whose constructor turns a topology and selections into JSON data.

    Only that data is stored, so loading needs neither topology nor code.

    Attributes
    ----------
    terms : list
        For each column, the JSON data that defines it. A subset of the columns keeps only their
        terms, and so computes no other column.
    parameters : dict
        The JSON data that all columns share.
    """

    def __init__(
        self,
        name: str,
        topology: md.Topology | None,
        columns: Iterable[Column],
        terms: Iterable[Any],
        **parameters: Any,
    ) -> None:
        elements = "" if topology is None else get_element_initials(topology)
        self._set_definition(name, elements, list(columns), list(terms), parameters)

    def _set_definition(
        self,
        name: str,
        elements: str,
        columns: Sequence[Column],
        terms: list[Any],
        parameters: dict[str, Any],
    ) -> None:
        if not columns or len(columns) != len(terms):
            raise ValueError(
                f"The CV {name!r} requires at least one column and one term per column, got "
                f"{len(columns)} columns and {len(terms)} terms."
            )
        FramesCV.__init__(self, name, columns)
        if len(set(self.names)) < len(columns):
            duplicate = next(label for label in self.names if self.names.count(label) > 1)
            raise ValueError(
                f"The CV {name!r} has the column {duplicate!r} twice. Remove the duplicate."
            )
        self.terms = terms
        self.parameters = parameters
        self._elements = elements
        self._matching_topology: md.Topology | None = None

    @property
    def atom_count(self) -> int:
        """The number of atoms of the topology, or 0 if the CV has none."""
        return len(self._elements)

    def column(self, key: int | str, name: str | None = None) -> Self:
        """Extract one column as a scalar CV that computes only that column.

        Parameters
        ----------
        key : int or str
            Name or index of the column.
        name : str, optional
            Name of the new CV. By default, the name of the column.

        Returns
        -------
        DescriptorCV
            A scalar CV of the same class, which can be used in OPS volumes.

        Raises
        ------
        ValueError
            If no column has the name ``key``.
        IndexError
            If the index ``key`` is out of range.

        Examples
        --------
        >>> sin_phi = ocx.DihedralsCV("dihedrals", topology).column("sin phi ALA2")
        """
        index = self._get_column_index(key)
        subset = self.take([index], name or self.names[index])
        subset.columns = (dataclasses.replace(subset.columns[0], name=subset.name),)
        return subset

    def take(self, keys: Iterable[int | str], name: str) -> Self:
        """Extract several columns as a CV that computes only those columns.

        Parameters
        ----------
        keys : Iterable[int or str]
            Names or indices of the columns, in the order of the result.
        name : str
            Name of the new CV.

        Returns
        -------
        DescriptorCV
            A CV of the same class.

        Raises
        ------
        ValueError
            If a name is unknown, a column is repeated, or ``keys`` is empty.
        IndexError
            If an index is out of range.
        """
        indices = [self._get_column_index(key) for key in keys]
        subset = type(self).__new__(type(self))
        subset._set_definition(
            name,
            self._elements,
            [self.columns[index] for index in indices],
            [self.terms[index] for index in indices],
            self.parameters,
        )
        return subset

    def _get_column_index(self, key: int | str) -> int:
        if not isinstance(key, str):
            if not -len(self.columns) <= key < len(self.columns):
                raise IndexError(
                    f"Column index {key} is out of range: {self.name!r} has the columns 0 to "
                    f"{len(self.columns) - 1}."
                )
            return int(key)
        names = self.names
        if key not in names:
            nearest = difflib.get_close_matches(key, names, cutoff=0.0)
            raise ValueError(
                f"The CV {self.name!r} has no column {key!r}. The most similar names are {nearest}."
            )
        return names.index(key)

    def to_dict(self) -> dict[str, Any]:
        # One JSON string, because the OPS storage formats convert lists and floats differently.
        """Serialize the CV for OPS storage and model files.

        Returns
        -------
        dict
            The ``name``, and the ``definition`` as a JSON string.
        """
        definition = {
            "version": FORMAT_VERSION,
            "elements": self._elements,
            "columns": [vars(column) for column in self.columns],
            "terms": self.terms,
            "parameters": self.parameters,
        }
        return {"name": self.name, "definition": to_json(definition)}

    @classmethod
    def from_dict(cls, dct: dict[str, Any]) -> Self:
        """Rebuild a CV from its serialized form.

        Parameters
        ----------
        dct : dict[str, Any]
            The result of ``to_dict``.

        Returns
        -------
        DescriptorCV
            An instance of this class.

        Raises
        ------
        CorruptFileError
            If the definition is damaged.
        UnsupportedVersionError
            If a later release wrote the definition.
        """
        with wrap_definition_errors(dct["name"]):
            stored = json.loads(dct["definition"])
            require_version(stored["version"], FORMAT_VERSION, f"The CV {dct['name']!r}")
            columns = [Column(**fields) for fields in stored["columns"]]
            parameters = stored["parameters"]
            if stored["version"] == 1 and issubclass(cls, KernelCV):
                parameters["ignores_system"] = True
            cv = cls.__new__(cls)
            cv._set_definition(
                dct["name"], stored["elements"], columns, stored["terms"], parameters
            )
        return cv

    def _check_system(self, frames: Frames) -> None:
        """Raise `IncompatibleDataError` if the atoms of `frames` differ from the CV's."""
        if frames.xyz.shape[1:] != (len(self._elements), 3):
            raise IncompatibleDataError(
                f"The CV {self.name!r} is defined on a topology of {len(self._elements)} atoms, "
                f"but these frames have {frames.n_atoms} in {frames.xyz.shape[2]} dimensions. "
                "Build the CV from the frames' topology, or pass frames of the CV's system."
            )
        topology = frames.topology
        if topology is self._matching_topology or not isinstance(topology, md.Topology):
            return
        initials = get_element_initials(topology)
        if initials != self._elements:
            for atom, expected, actual in zip(
                topology.atoms, self._elements, initials, strict=True
            ):
                if expected != actual and "-" not in (expected, actual):
                    raise IncompatibleDataError(
                        f"The frames' topology does not match that of the CV {self.name!r}: atom "
                        f"{atom.index} is {atom} here, but a different element in the CV. Build "
                        "the CV from the frames' topology."
                    )
        self._matching_topology = topology

    def _validate_indices(self, atoms: ArrayLike) -> np.ndarray:
        """Convert atom indices for a kernel. They may come from a file, and kernels check no
        bounds.
        """
        indices = np.array(atoms, dtype=np.int64)
        if indices.size and not 0 <= indices.min() <= indices.max() < len(self._elements):
            raise CorruptFileError(
                f"The CV {self.name!r} references atoms that its topology lacks. Restore its file "
                "from a backup, or define the CV again."
            )
        return indices


class KernelCV(DescriptorCV):
    """A descriptor of atoms in three dimensions that a compiled kernel computes.

    Kernels release the GIL, so the frames of a chunk are divided among threads. A subclass
    implements ``_run_kernel``, and ``_pull_back`` if it has a gradient.

    The box is ignored if the frames come from a nonperiodic System. Definitions of version 1, which
    have ``parameters["ignores_system"]``, decide that from the box alone, as they did in training.
    """

    _atoms_per_thread = 200_000
    """Minimum number of atom positions for which an additional thread is faster."""

    _vacuum_detector: VacuumDetector | None = None

    def ignoring_box(self) -> Self:
        """Return a copy of this CV that ignores the box, for a nonperiodic system.

        Only frames without a System need this, such as a droplet's in a trajectory file. OpenMM's
        placeholder box around a few molecules in vacuum is ignored even then.

        Returns
        -------
        KernelCV
            A CV of the same class and name that applies no periodic boundary conditions.
        """
        cv = self.take(range(len(self.columns)), self.name)
        cv.parameters = self.parameters | {"periodic": False}
        return cv

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The names of the columns that have no usable gradient."""
        hooks = ("_pull_back", "_differentiate_kernel")
        has_gradient = any(
            getattr(type(self), hook) is not getattr(KernelCV, hook) for hook in hooks
        )
        return [] if has_gradient else self.names

    def differentiate(self, frames: Frames) -> tuple[np.ndarray, PullBack]:
        if names := self.nondifferentiable_names:
            raise NoGradientError(names)
        with wrap_definition_errors(self.name):
            self._check_system(frames)
            return self._differentiate_kernel(
                *prepare_kernel_inputs(self._remove_placeholder_boxes(frames))
            )

    def uses_box(self, is_periodic: bool | None) -> bool | None:
        """Return whether the box applies to frames of a System with the given periodicity.

        Parameters
        ----------
        is_periodic : bool or None
            The periodicity of the System, or None if it is unknown.

        Returns
        -------
        bool or None
            None if that depends on whether a frame's box is OpenMM's placeholder.
        """
        if not self.parameters.get("periodic", True):
            return False
        return None if self.parameters.get("ignores_system") else is_periodic

    def _compute(self, frames: Frames) -> np.ndarray:
        with wrap_definition_errors(self.name):
            self._check_system(frames)
            return self._compute_in_threads(frames)

    def _compute_in_threads(self, frames: Frames) -> np.ndarray:
        from ops_committor_xai.kernels.compilation import get_thread_count

        xyz, cells = prepare_kernel_inputs(self._remove_placeholder_boxes(frames))
        thread_count = min(
            get_thread_count(), len(xyz), len(xyz) * frames.n_atoms // self._atoms_per_thread
        )
        if thread_count < 2:
            return self._run_kernel(xyz, cells)
        with ThreadPoolExecutor(thread_count) as pool:
            parts = pool.map(
                self._run_kernel,
                np.array_split(xyz, thread_count),
                np.array_split(cells, thread_count),
            )
            return np.concatenate(list(parts))

    def _remove_placeholder_boxes(self, frames: Frames) -> Frames:
        if (uses_box := self.uses_box(frames.is_periodic)) is not None:
            return frames if uses_box else Frames(frames.xyz)
        if frames.box is None or not isinstance(frames.topology, md.Topology):
            return frames
        if self._vacuum_detector is None or self._vacuum_detector.topology is not frames.topology:
            self._vacuum_detector = VacuumDetector(frames.topology)
        is_periodic = ~self._vacuum_detector(frames)
        return (
            frames
            if is_periodic.all()
            else Frames(frames.xyz, frames.box * is_periodic[:, None, None])
        )

    def _run_kernel(self, xyz: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Compute the values (frames, columns) from contiguous coordinates and periodic cells."""
        raise NotImplementedError

    def _differentiate_kernel(
        self, xyz: np.ndarray, cells: np.ndarray
    ) -> tuple[np.ndarray, PullBack]:
        """Override this instead of ``_pull_back`` to reuse intermediate results of the values."""
        return self._run_kernel(xyz, cells), partial(self._pull_back, xyz, cells)

    def _pull_back(
        self, xyz: np.ndarray, cells: np.ndarray, cotangents: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Add the vector-Jacobian product of `cotangents` (frames, columns) to `gradient`."""
        raise NotImplementedError


def scatter_columns(values: np.ndarray, order: np.ndarray, width: int) -> np.ndarray:
    """Transpose ``array.take(order, axis=1)`` for distinct indices: other columns are zero."""
    scattered = np.zeros((len(values), width))
    scattered[:, order] = values
    return scattered


def prepare_kernel_inputs(frames: Frames) -> tuple[np.ndarray, np.ndarray]:
    """Return coordinates and periodic cells in the memory layout that kernels are compiled for."""
    from ops_committor_xai.kernels.cell import build_cells

    boxes = np.array(frames.get_box_or_zeros(), np.float64, order="C")
    return np.require(frames.xyz, requirements=["C", "W"]), build_cells(boxes)


def require_positive(value: QuantityLike, keyword: str) -> float:
    """Return `value` in nm, ps and kJ/mol, or raise unless it is positive and finite."""
    number = float(strip_units(value))
    if not 0 < number < np.inf:
        raise ValueError(f"{keyword} must be a positive number, not {value}.")
    return number
