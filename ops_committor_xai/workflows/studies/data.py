"""The simulation results of a study, in a file small enough to bundle with the package."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.analysis.crossings import Crossings
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.umbrella_samples import BLOCKS_PER_WINDOW, UmbrellaSamples
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError, UnsupportedSourceError
from ops_committor_xai.utils.formats import require_version
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.zip_archives import read_npz

VERSION = 1
_MAX_16_BIT_VALUE_COUNT = 1_000_000
_TABLES = ("configurations", "sample_values", "paths")


@dataclass(frozen=True, eq=False, repr=False)
class StudyData(DisplayMixin):
    """The results of a study's simulation, without atomic coordinates.

    Attributes
    ----------
    shots : CommittorData
        The features of each configuration, and the outcomes of all its shots.
    configurations : DataFrame
        For the same rows: the conventional coordinates, the ``source_path``, and each stage's
        outcome counts, such as ``survey A`` and ``survey B``.
    samples : UmbrellaSamples
        The values of the biased coordinates in each umbrella window.
    sample_values : DataFrame
        Other CVs at those samples. ``q`` is that of the model trained during the simulation.
    crossings : dict of Crossings
        Velocities and outcomes at each dividing surface, for rates.
    paths : DataFrame
        A row for each transition path, if any were sampled.
    """

    shots: CommittorData
    configurations: pd.DataFrame
    samples: UmbrellaSamples
    sample_values: pd.DataFrame
    crossings: dict[str, Crossings] = field(default_factory=dict)
    paths: pd.DataFrame = field(default_factory=pd.DataFrame)

    def get_stage_counts(self, stage: str) -> np.ndarray:
        """Return the outcome counts of one stage of the simulation.

        Parameters
        ----------
        stage : str
            Name of the stage, such as ``"survey"`` or ``"q test"``.

        Returns
        -------
        ndarray of int, shape (n_configurations, 2)
            The numbers of shots that ended in A and in B.
        """
        return self.configurations[[f"{stage} A", f"{stage} B"]].to_numpy()

    @property
    def time_indices(self) -> np.ndarray:
        """Each configuration's position in sampling time: its path, or the tenth of its window.

        Error bars follow this order, since differences between windows are design and not noise.
        """
        source_paths = self.configurations["source_path"].to_numpy()
        if len(self.paths):
            return pd.Index(self.paths["id"]).get_indexer(source_paths)
        return source_paths % BLOCKS_PER_WINDOW

    def __getitem__(self, rows: ArrayLike) -> StudyData:
        """Return the study restricted to the configurations in the boolean mask ``rows``."""
        mask = np.asarray(rows)
        table = self.configurations[mask].reset_index(drop=True)
        return dataclasses.replace(self, shots=self.shots[mask], configurations=table)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return ["<StudyData>", repr(self.shots), repr(self.samples)]

    def save(self, path: FilePath) -> None:
        """Write an ``.npz`` file, with each feature quantized to 8 or 16 bits of its range.

        Parameters
        ----------
        path : FilePath
            The file to write.
        """
        shots, samples = self.shots, self.samples
        dtype = np.uint16 if shots.x.size <= _MAX_16_BIT_VALUE_COUNT else np.uint8
        low, step = shots.x.min(axis=0), np.ptp(shots.x, axis=0) / np.iinfo(dtype).max
        levels = np.rint((shots.x - low) / np.where(step > 0, step, 1)).astype(dtype)
        groups: dict[str, dict[str, Any]] = {
            "file": {"version": VERSION},
            "features": {"names": shots.names, "low": low, "step": step, "levels": levels.T.copy()},
            "shots": {
                key: getattr(shots, key) for key in ("counts", "blocks", "uncommitted", "pairs")
            },
            "windows": dataclasses.asdict(samples.windows),
            "samples": {
                key: getattr(samples, key)
                for key in ("window", "values", "temperature", "interval")
            },
            **{name: dict(getattr(self, name).items()) for name in _TABLES},
            **{f"crossings {name}": vars(part) for name, part in self.crossings.items()},
        }
        arrays = {
            f"{name}/{key}": value for name, group in groups.items() for key, value in group.items()
        }
        with replace_atomically(path) as temporary_path:
            np.savez_compressed(temporary_path, **arrays)

    @classmethod
    def load(cls, path: FilePath, features: Features) -> StudyData:
        """Read a file that `save` wrote.

        Parameters
        ----------
        path : FilePath
            The file to read.
        features : Features
            The study's features, with which a model trained on the data can evaluate new frames.

        Returns
        -------
        StudyData

        Raises
        ------
        UnsupportedSourceError
            If the file does not contain a study.
        IncompatibleDataError
            If its feature names differ from those of ``features``.
        """
        groups: dict[str, dict[str, Any]] = {}
        for key, array in read_npz(path).items():
            name, _, member = key.partition("/")
            groups.setdefault(name, {})[member] = array if array.ndim else array.item()
        if "version" not in groups.get("file", {}):
            raise UnsupportedSourceError(
                f"{path} contains no study data. Pass a data.npz that simulate_study wrote."
            )
        require_version(groups["file"]["version"], VERSION, path)
        feature_fields = groups["features"]
        if feature_fields["names"].tolist() != features.names:
            raise IncompatibleDataError(
                f"The features in {path} are not this study's. Simulate the study again."
            )
        x = feature_fields["low"] + feature_fields["step"] * feature_fields["levels"].T
        window_fields = groups["windows"]
        windows = Windows(tuple(window_fields.pop("names").tolist()), **window_fields)
        return cls(
            shots=CommittorData(x, features=features, **groups["shots"]),
            samples=UmbrellaSamples(windows, **groups["samples"]),
            crossings={
                name.removeprefix("crossings "): Crossings(**group)
                for name, group in groups.items()
                if name.startswith("crossings ")
            },
            **{name: pd.DataFrame(groups.get(name)) for name in _TABLES},
        )


def tabulate_stages(
    stages: dict[str, Shots], features: Features, coordinates: Features
) -> tuple[CommittorData, pd.DataFrame]:
    """Build `StudyData.shots` and `StudyData.configurations` from the shots of each stage."""
    shots = Shots.merge(list(stages.values()))
    table = pd.DataFrame(coordinates.compute(shots.frames), columns=coordinates.names)
    table["source_path"] = get_source_paths(shots)
    row_indices = {key: row for row, key in enumerate(shots.frames.compute_fingerprints())}
    for stage, part in stages.items():
        counts = np.zeros((len(shots), 2), int)
        counts[[row_indices[key] for key in part.frames.compute_fingerprints()]] = part.counts
        table[[f"{stage} A", f"{stage} B"]] = counts
    return shots.featurize(features), table


def get_source_paths(shots: Shots) -> np.ndarray:
    """Return the path, or the block of a window, that each configuration comes from."""
    return shots.table.groupby("configuration")["source_path"].first().to_numpy()
