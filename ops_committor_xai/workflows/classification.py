"""The pipeline of ``committor-xai classify``: from labeled trajectories to a residue report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from openpathsampling import Volume

from ops_committor_xai.cvs.automatic_residues import residue_positions
from ops_committor_xai.cvs.geometry import DistancesCV
from ops_committor_xai.explain.residue_table import residue_table
from ops_committor_xai.frames.residue_ranges import select_site
from ops_committor_xai.io.campaign_setup import load_setup
from ops_committor_xai.io.states_file import load_states_file
from ops_committor_xai.io.trajectories import read_first_frame
from ops_committor_xai.models.classifier.balancing import import_resampling_library
from ops_committor_xai.models.classifier.rules import Thresholds
from ops_committor_xai.models.classifier.trainer import MODELS, ClassifierTrainer
from ops_committor_xai.models.files import load_model
from ops_committor_xai.models.tsdar.model import TSDARModel
from ops_committor_xai.workflows.reports.classifier import build_classifier_report
from ops_committor_xai.workflows.reports.report import Report, prepare_output_directory
from ops_committor_xai.workflows.state_options import StateOptions


@dataclass(frozen=True)
class ClassDefinition:
    """The classes, defined in exactly one of four ways.

    Attributes
    ----------
    labels_file : Path, optional
        A table with one row per frame.
    distance_atoms, edges, names : sequence
        Two atom selections, the boundaries between ranges of their distance in nm, and the names
        of the ranges.
    tsdar_file : Path, optional
        A TS-DAR model, whose states are the classes.
    states : StateOptions, optional
        OPS volumes, which are the classes.
    """

    labels_file: Path | None = None
    distance_atoms: Sequence[str] | None = None
    edges: Sequence[float] = ()
    names: Sequence[str] = ()
    tsdar_file: Path | None = None
    states: StateOptions | None = None

    def load_labels(
        self, files: Sequence[Path], top: Path | None
    ) -> Path | Thresholds | TSDARModel | Sequence[Volume]:
        """Return the ``labels`` argument of `ClassifierTrainer.read`."""
        if self.distance_atoms:
            topology = read_first_frame(files, top).topology
            atoms = [select_site(topology, atom) for atom in self.distance_atoms]
            distance = DistancesCV("distance", topology, [atoms])
            return Thresholds(distance, self.edges, self.names)
        if self.tsdar_file:
            model = load_model(self.tsdar_file)
            if not isinstance(model, TSDARModel):
                raise ValueError(
                    f"--tsdar {self.tsdar_file} is a {model.kind} model. Pass the model that "
                    "`committor-xai states` wrote."
                )
            return model
        if self.states is None:
            assert self.labels_file is not None
            return self.labels_file
        if self.states.states_file:
            return load_states_file(self.states.states_file, files, self.states.names)
        return load_setup(files[0], self.states.names, self.states.trust, sampling=False).states


def classify_trajectories(
    files: Sequence[Path],
    output_directory: Path,
    classes: ClassDefinition,
    *,
    top: Path | None = None,
    selection: str | None = None,
    align: str | None = None,
    regions: Mapping[str, str] | None = None,
    gpcrdb: Path | None = None,
    architecture: str = "mlp",
    balance: str = "weights",
    compare: bool = False,
    stride: int = 1,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Train a classifier on ``files``, and write the report on what distinguishes the classes.

    ``selection`` and ``align`` are passed to `residue_positions`, and ``regions`` and ``gpcrdb`` to
    `residue_table`. With ``compare``, every other balancing method and architecture is also fitted.
    """
    prepare_output_directory(output_directory, "classify")
    if compare:
        import_resampling_library("smote")  # Report a missing extra before reading any data.
    features = residues = comparison = None
    if selection or align:
        features = [residue_positions(read_first_frame(files, top), selection or "protein", align)]
    if gpcrdb or regions:
        residues = residue_table(read_first_frame(files, top), gpcrdb=gpcrdb, regions=regions)
    trainer = ClassifierTrainer(features, balance, model=architecture, seed=seed, progress=progress)
    data, labels = trainer.read(files, classes.load_labels(files, top), top=top, stride=stride)
    model = trainer.fit(data, labels)
    if compare:
        other_models = [name for name in MODELS if name != trainer.model]
        by_model = trainer.compare(data, labels, models=other_models, remedies=[trainer.balance])
        comparison = pd.concat([trainer.compare(data, labels), by_model])
    report = build_classifier_report(model, data, residues, comparison, seed, progress)
    report.inputs = [*files, *filter(None, [top, classes.labels_file, classes.tsdar_file, gpcrdb])]
    report.write(output_directory)
    return report
