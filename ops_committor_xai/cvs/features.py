"""Concatenation of several CVs into the input of a model."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import openpathsampling as paths
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.base import (
    Differentiable,
    FramesCV,
    NoGradientError,
    PullBack,
    compute_in_chunks,
    find_package_cv_class,
)
from ops_committor_xai.cvs.columns import Column, as_columns
from ops_committor_xai.cvs.descriptor import DescriptorCV
from ops_committor_xai.cvs.library import LibraryCV, make_numbered_names
from ops_committor_xai.cvs.table import TableCV
from ops_committor_xai.cvs.velocity_check import require_velocity_independence
from ops_committor_xai.frames.frames import Frames, FramesLike
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UnsupportedVersionError
from ops_committor_xai.utils.formats import require_version
from ops_committor_xai.utils.units import strip_units

SPEC_VERSION = 1

type _CVOrName = paths.CollectiveVariable | str


class Features(Differentiable):
    """A list of OPS CVs whose columns are concatenated into the input of a model.

    Parameters
    ----------
    cvs : FeaturesLike
        CVs of this package, user-defined OPS CVs, other `Features`, or the names of CVs that are
        stored in the campaign.

    Raises
    ------
    ValueError
        If ``cvs`` is empty, or two CVs have the same name.
    TypeError
        If an item is neither a CV nor a name.

    Notes
    -----
    A user-defined CV counts as one column until its first evaluation determines its width.
    If two CVs use the same column name, both columns are prefixed with their CV's name.

    Examples
    --------
    >>> dihedrals = ocx.DihedralsCV("dihedrals", trajectory.topology)
    >>> features = ocx.Features([dihedrals, ocx.DistancesCV("r", trajectory.topology, [(5, 17)])])
    >>> values = features.compute(trajectory)
    """

    def __init__(self, cvs: FeaturesLike) -> None:
        self.cvs: tuple[Any, ...] = tuple(_iter_cvs(cvs))
        if not self.cvs:
            raise ValueError("cvs is empty. Features requires at least one CV.")
        for name, count in Counter(map(_get_name, self.cvs)).items():
            if count > 1:
                raise ValueError(f"{count} CVs are named {name!r}. Give each a unique name.")
        self._entries = [LibraryCV.from_ops(cv) or cv for cv in self.cvs]
        self._widths: dict[str, int] = {}
        self._columns: tuple[Column, ...] | None = None

    @property
    def columns(self) -> tuple[Column, ...]:
        """The description of each column."""
        if self._columns is None:
            columns_by_cv = {_get_name(cv): self._get_columns(cv) for cv in self._entries}
            self._columns = _merge_dihedral_families(_disambiguate_names(columns_by_cv))
        return self._columns

    @property
    def names(self) -> list[str]:
        """The name of each column."""
        return [column.name for column in self.columns]

    @property
    def unresolved_names(self) -> list[str]:
        """The names of stored CVs that have not been resolved from a campaign yet."""
        return [cv for cv in self.cvs if isinstance(cv, str)]

    @property
    def time_reversible(self) -> bool:
        """Whether no value depends on the direction of the velocities."""
        return all(getattr(cv, "cv_time_reversible", False) for cv in self._entries)

    @property
    def nondifferentiable_names(self) -> list[str]:
        """The names of the columns that have no usable gradient."""
        names = []
        for cv, indices in self.iter_column_ranges():
            if not isinstance(cv, FramesCV):
                names += [self.columns[index].name for index in indices]
            elif own_names := set(cv.nondifferentiable_names):
                columns = zip(indices, cv.names, strict=True)
                names += [self.columns[index].name for index, name in columns if name in own_names]
        return names

    def select_differentiable(self) -> Features:
        """Return the features that have a gradient, to train a model that can be biased.

        Returns
        -------
        Features
            These features without ``nondifferentiable_names``.

        Raises
        ------
        ValueError
            If no column has a gradient.
        """
        return self.drop(self.nondifferentiable_names)

    def drop(self, names: Iterable[str]) -> Features:
        """Return these features without some columns.

        Parameters
        ----------
        names : Iterable[str]
            Names of columns. A user-defined CV is dropped only with all of its columns.

        Returns
        -------
        Features

        Raises
        ------
        ValueError
            If a name is unknown, or no column remains.
        """
        dropped_names = {names} if isinstance(names, str) else set(names)
        if unknown_names := dropped_names - set(self.names):
            raise ValueError(
                f"names has {sorted(unknown_names)}, which are not columns of {self!r}."
            )
        features, _ = self.select_columns([name not in dropped_names for name in self.names])
        features._columns = None  # Names that were ambiguous may now be unique.
        return features

    def select_columns(self, mask: ArrayLike) -> tuple[Features, np.ndarray]:
        """Omit the columns that are not selected, wherever a CV can compute the others alone.

        Parameters
        ----------
        mask : ArrayLike
            Whether each column is required.

        Returns
        -------
        features : Features
            The selected columns, and the other columns of CVs that cannot be split.
        indices : numpy.ndarray
            The index of each of their columns in these features.

        Raises
        ------
        ValueError
            If no column is selected.
        """
        cvs, indices, mask = [], [], np.asarray(mask, bool)
        for cv, columns in self.iter_column_ranges():
            selected = np.flatnonzero(mask[columns])
            if 0 < len(selected) < len(columns) and isinstance(cv, DescriptorCV):
                cvs.append(cv.take(selected.tolist(), cv.name))
                indices += [columns[index] for index in selected]
            elif len(selected):
                cvs.append(cv)
                indices += columns
        if not cvs:
            raise ValueError(
                f"None of the columns of {self!r} remains. Use this package's descriptors, such "
                "as DistancesCV and DihedralsCV, as features."
            )
        features = Features(cvs)
        features._widths = dict(self._widths)
        features._columns = tuple(self.columns[index] for index in indices)
        return features, np.array(indices)

    def differentiate(self, frames: Frames) -> tuple[np.ndarray, PullBack]:
        try:
            parts = [cv.differentiate(frames) for cv in self._entries if isinstance(cv, FramesCV)]
        except NoGradientError:
            parts = []
        if len(parts) < len(self._entries):
            raise NoGradientError(self.nondifferentiable_names)
        if len(parts) == 1:
            return parts[0]

        def pull_back(cotangents: np.ndarray, gradient: np.ndarray) -> None:
            end = 0
            for values, pull_back_part in parts:
                start, end = end, end + values.shape[1]
                pull_back_part(np.ascontiguousarray(cotangents[:, start:end]), gradient)

        return np.hstack([values for values, _ in parts]), pull_back

    def resolve(self, lookup: Callable[[str], paths.CollectiveVariable]) -> Features:
        """Replace the names of stored CVs with the CVs.

        Parameters
        ----------
        lookup : Callable[[str], openpathsampling.CollectiveVariable]
            Returns the CV with the given name.

        Returns
        -------
        Features
            Features without unresolved names.
        """
        if not self.unresolved_names:
            return self
        return Features([lookup(cv) if isinstance(cv, str) else cv for cv in self.cvs])

    def compute(self, frames: FramesLike) -> np.ndarray:
        """Compute the values of all columns.

        Parameters
        ----------
        frames : FramesLike
            A snapshot, a list of snapshots, or an OPS or MDTraj trajectory.

        Returns
        -------
        numpy.ndarray of shape (n_frames, n_columns)
            The values, in the order of ``names``.

        Raises
        ------
        ValueError
            If the name of a stored CV is unresolved.
        IncompatibleDataError
            If the frames belong to a different system, or the width of a user-defined CV changes.
            Also if a CV depends on velocities, and the frames have none.
        """
        if names := self.unresolved_names:
            raise ValueError(
                f"{', '.join(map(repr, names))} can only be looked up in an OPS file. Fit on the "
                "campaign that stores it, or pass the CV itself instead of its name."
            )
        return compute_in_chunks(self._compute, frames, len(self.columns))

    def __call__(self, frames: FramesLike) -> np.ndarray:
        """Evaluate like an OPS CV: a vector for a snapshot, one row per frame for a trajectory."""
        values = self.compute(frames)
        return values[0] if isinstance(frames, paths.BaseSnapshot) else values

    def to_spec(self) -> dict[str, Any]:
        """Serialize the features as JSON data that contains no code.

        Returns
        -------
        dict
            The input of `from_spec`. For a user-defined CV, it contains only the name and width.
        """
        return {"version": SPEC_VERSION, "cvs": [self._serialize_cv(cv) for cv in self._entries]}

    @classmethod
    def from_spec(
        cls,
        spec: Mapping[str, Any],
        cvs: FeaturesLike | Mapping[str, paths.CollectiveVariable] | None = None,
    ) -> Features:
        """Rebuild features from their serialized form.

        Parameters
        ----------
        spec : Mapping[str, Any]
            The result of `to_spec`.
        cvs : FeaturesLike or Mapping[str, openpathsampling.CollectiveVariable], optional
            The user-defined CVs that ``spec`` names, as a list or a dictionary by name. A `TableCV`
            here replaces the stored table of the same name.

        Returns
        -------
        Features
            The rebuilt features.

        Raises
        ------
        ValueError
            If ``cvs`` lacks a user-defined CV.
        UnsupportedVersionError
            If a later release wrote ``spec``.
        """
        require_version(spec["version"], SPEC_VERSION, "This set of features")
        if not isinstance(cvs, Mapping):
            cvs = {_get_name(cv): cv for cv in _iter_cvs([] if cvs is None else cvs)}
        user_entries = [entry for entry in spec["cvs"] if "class" not in entry]
        if missing := [entry["name"] for entry in user_entries if entry["name"] not in cvs]:
            raise ValueError(
                f"These features use your own CV {', '.join(map(repr, missing))}, of which only "
                "the name is saved. Pass a CV with that name in cvs=[...]."
            )
        features = cls([_deserialize_cv(entry, cvs) for entry in spec["cvs"]])
        features._widths = {
            entry["name"]: entry["width"] for entry in user_entries if entry["width"]
        }
        return features

    def __repr__(self) -> str:
        parts = ", ".join(f"{_get_name(cv)} ({len(self._get_columns(cv))})" for cv in self._entries)
        return f"<Features: {len(self.columns)} columns from {parts}>"

    def iter_column_ranges(self) -> Iterator[tuple[Any, range]]:
        """Iterate over the CVs, with the indices of their columns.

        Returns
        -------
        Iterator[tuple[CollectiveVariable, range]]
            An ``MDTrajFunctionCV`` is replaced by the equivalent CV that is stored as data.
        """
        end = 0
        for cv in self._entries:
            start, end = end, end + len(self._get_columns(cv))
            yield cv, range(start, end)

    def _get_columns(self, cv: _CVOrName) -> tuple[Column, ...]:
        if isinstance(cv, FramesCV):
            return cv.columns
        return as_columns(make_numbered_names(_get_name(cv), self._widths.get(_get_name(cv), 1)))

    def _serialize_cv(self, cv: paths.CollectiveVariable) -> dict[str, Any]:
        if find_package_cv_class(type(cv).__name__) is type(cv):
            return {"name": cv.name, "class": type(cv).__name__, "dict": cv.to_dict()}
        return {"name": _get_name(cv), "width": self._widths.get(_get_name(cv))}

    def _compute(self, frames: Frames) -> np.ndarray:
        snapshots = frames.snapshots
        parts = []
        for cv in self._entries:
            if isinstance(cv, FramesCV):
                parts.append(cv._compute(frames).reshape(len(frames), -1))
            else:
                if frames.snapshots is None:
                    require_velocity_independence(cv, frames, self._evaluate_user_cv)
                snapshots = snapshots or frames.to_snapshots()
                parts.append(self._evaluate_user_cv(cv, snapshots))
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def _evaluate_user_cv(
        self, cv: paths.CollectiveVariable, snapshots: list[paths.BaseSnapshot]
    ) -> np.ndarray:
        values = strip_units(cv(paths.Trajectory(snapshots)))
        try:
            if not isinstance(values, np.ndarray) or values.dtype == object:
                values = [strip_units(value) for value in values]
            table = np.asarray(values, dtype=float).reshape(len(snapshots), -1)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The CV {cv.name!r} must return a number, or an array of fixed size, per frame."
            ) from error
        if cv.name not in self._widths:
            self._widths[cv.name] = table.shape[1]
            self._columns = None
        elif self._widths[cv.name] != table.shape[1]:
            raise IncompatibleDataError(
                f"The CV {cv.name!r} returns {table.shape[1]} values per frame, but previously "
                f"returned {self._widths[cv.name]}. Use the same CV throughout."
            )
        return table


type FeaturesLike = (
    Features | paths.CollectiveVariable | str | Iterable[paths.CollectiveVariable | str]
)
"""`Features`, an OPS CV, the name of a stored CV or table column, or a list of CVs and names."""


def as_features(cvs: FeaturesLike) -> Features:
    """Convert `cvs` to `Features`. An instance is returned as is, with its recorded CV widths."""
    return cvs if isinstance(cvs, Features) else Features(cvs)


def _get_name(cv: _CVOrName) -> str:
    return cv if isinstance(cv, str) else cv.name


def _iter_cvs(cvs: FeaturesLike) -> Iterator[_CVOrName]:
    if isinstance(cvs, Features):
        yield from cvs.cvs
    elif isinstance(cvs, str) or (callable(cvs) and hasattr(cvs, "name")):
        yield cvs
    elif isinstance(cvs, Iterable):
        for cv in cvs:
            yield from _iter_cvs(cv)
    else:
        raise TypeError(
            f"cvs must contain OPS CVs or names of stored CVs, got {type(cvs).__name__}. Wrap a "
            "function of a snapshot in paths.FunctionCV(name, function)."
        )


def _deserialize_cv(
    entry: Mapping[str, Any], cvs: Mapping[str, paths.CollectiveVariable]
) -> paths.CollectiveVariable:
    if "class" not in entry:
        return cvs[entry["name"]]
    cv_class = find_package_cv_class(entry["class"])
    if cv_class is None:
        raise UnsupportedVersionError(
            f"The CV {entry['name']!r} is a {entry['class']}, a class that this release does not "
            "have. Upgrade ops_committor_xai."
        )
    saved = cv_class.from_dict(dict(entry["dict"]))
    # A table covers only the frames it was made for, so a table for other frames may replace it.
    if isinstance(saved, TableCV) and isinstance(replacement := cvs.get(saved.name), TableCV):
        return replacement.take(saved.names, saved.name)
    return cvs.get(saved.name, saved) if isinstance(saved, TableCV) else saved


def _disambiguate_names(columns_by_cv: dict[str, tuple[Column, ...]]) -> list[Column]:
    counts = Counter(column.name for columns in columns_by_cv.values() for column in columns)
    distinct = []
    for name, columns in columns_by_cv.items():
        ambiguous_groups = {column.group for column in columns if counts[column.name] > 1} - {name}
        for column in columns:
            if column.group in ambiguous_groups:
                column = dataclasses.replace(
                    column, name=f"{name}: {column.name}", group=f"{name}: {column.group}"
                )
            distinct.append(column)
    return distinct


def _merge_dihedral_families(columns: list[Column]) -> tuple[Column, ...]:
    """Assign a campaign's dihedral CV to the family of the other dihedrals about its bond."""
    families: dict[frozenset[int], str] = {}
    for column in columns:
        if column.kind == "sin_dihedral" and not column.family.startswith("improper"):
            families.setdefault(frozenset(column.atoms[1:3]), column.family)
    return tuple(
        dataclasses.replace(column, family=family, shell=family)
        if column.kind == "dihedral" and (family := families.get(frozenset(column.atoms[1:3])))
        else column
        for column in columns
    )
