"""Training of state classifiers, and comparison of architectures and balancing methods."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import softmax

from ops_committor_xai.cvs.automatic_residues import choose_classifier_features
from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.io.trajectories import Trajectories, read_trajectories
from ops_committor_xai.models.classifier.balancing import (
    BALANCING_METHODS,
    balance_classes,
    import_resampling_library,
    sample_rows_per_class,
)
from ops_committor_xai.models.classifier.calibration import Calibration
from ops_committor_xai.models.classifier.evaluation import Evaluation
from ops_committor_xai.models.classifier.labels import (
    FrameValues,
    align_with_frames,
    convert_explicit_labels,
)
from ops_committor_xai.models.classifier.model import ClassifierModel
from ops_committor_xai.models.classifier.networks import compute_prior_scales, fit_network
from ops_committor_xai.models.classifier.rules import (
    InVolumes,
    Thresholds,
    as_rule,
    convert_rule_codes,
)
from ops_committor_xai.models.classifier.split import Split, split_frames
from ops_committor_xai.models.model import BACKGROUND_ROWS
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.models.state_model import StatesModel
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar, emit_warning
from ops_committor_xai.utils.types import FilePath

MODELS = ("mlp", "cnn", "linear", "tree", "forest")

type LabelsLike = FrameValues | FilePath | Thresholds | InVolumes | StatesModel
"""Explicit labels, the path of a table of them, a list of OPS volumes, or a labeling rule."""


@dataclass(frozen=True)
class ClassifierTrainer:
    """Train a classifier of known states, and score it on uncorrelated held-out frames.

    Parameters
    ----------
    features : FeaturesLike, optional
        Model inputs. By default, a protein's residue positions after superposition.
    balance : str
        Correction for class imbalance: ``weights`` (1 − n_class / n), ``oversample``,
        ``undersample``, ``smote``, ``adasyn``, ``smoteenn``, ``nearmiss`` or ``none``.
    model : str
        Architecture: ``mlp`` (a small multilayer perceptron), ``cnn`` (1-D convolutions along the
        sequence), ``linear``, ``tree`` or ``forest``.
    epochs : int, optional
        Training epochs of a network. By default, enough for 500 optimizer steps, and at least 4.
    seed : int or None
        Seed of the split, the resampling and the training.
    progress : bool
        Whether to show progress bars.

    Raises
    ------
    ValueError
        If ``balance`` or ``model`` is unknown, or ``epochs`` is below 1.
    ImportError
        If ``balance`` resamples and imbalanced-learn is not installed.

    Examples
    --------
    >>> labels = ocx.Thresholds(distance, [3.1, 4.0], ["closed", "intermediate", "open"])
    >>> model = ocx.ClassifierTrainer().fit("adk.dcd", labels, top="adk.psf")
    >>> print(model.evaluation)
    """

    features: FeaturesLike | None = None
    balance: str = "weights"
    _: KW_ONLY
    model: str = "mlp"
    epochs: int | None = None
    seed: int | None = 0
    progress: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "balance", str(self.balance).lower())
        if self.balance not in BALANCING_METHODS:
            raise ValueError(
                f"balance={self.balance!r} (--balance) is unknown. "
                f"Use one of {list(BALANCING_METHODS)}."
            )
        import_resampling_library(self.balance)  # Fail before any frame is read.
        if self.model not in MODELS:
            raise ValueError(
                f"model={self.model!r} (--model) is unknown. Use one of {list(MODELS)}."
            )
        if self.epochs is not None and self.epochs < 1:
            raise ValueError(f"epochs must be at least 1, got {self.epochs}.")

    def fit(
        self,
        x: SourceLike,
        labels: LabelsLike,
        blocks: FrameValues | None = None,
        *,
        top: TopologyLike | None = None,
        stride: int = 1,
    ) -> ClassifierModel:
        """Train on about four fifths of the frames, and score the rest.

        Parameters
        ----------
        x : SourceLike
            One or more trajectories in time order, as accepted by `read_trajectories`.
        labels : LabelsLike
            One label per frame (None or NaN excludes the frame), the path of a table of labels,
            `Thresholds`, `InVolumes`, a list of OPS volumes, or a `TSDARModel`.
        blocks : array_like, optional
            One block label per frame. A block is never divided by the split. By default the
            blocks are whole trajectories or segments of them.
        top : TopologyLike, optional
            Topology for trajectory files that contain none.
        stride : int
            Interval between the frames to use.

        Returns
        -------
        ClassifierModel
            The trained model. A warning is emitted if it is not clearly better than chance.

        Raises
        ------
        InsufficientDataError
            If there are fewer than two classes, or a class has too few frames or blocks.
        IncompatibleDataError
            If the number of labels differs from the number of frames.
        """
        data, labels = self.read(x, labels, top=top, stride=stride)
        model = self._fit_split(data, labels, self._split_frames(data, labels, blocks))
        if not model.evaluation.has_signal:
            emit_warning(model.evaluation.verdict)
        return model

    def compare(
        self,
        x: SourceLike,
        labels: LabelsLike,
        blocks: FrameValues | None = None,
        *,
        remedies: Iterable[str] = BALANCING_METHODS,
        models: Iterable[str] | None = None,
        top: TopologyLike | None = None,
        stride: int = 1,
    ) -> pd.DataFrame:
        """Fit each architecture with each balancing method, on the same split.

        Parameters
        ----------
        x : SourceLike
            One or more trajectories in time order, as accepted by `read_trajectories`.
        labels : LabelsLike
            One label per frame (None or NaN excludes the frame), the path of a table of labels,
            `Thresholds`, `InVolumes`, a list of OPS volumes, or a `TSDARModel`.
        blocks : array_like, optional
            One block label per frame. A block is never divided by the split. By default the
            blocks are whole trajectories or segments of them.
        remedies : iterable of str
            Values of ``balance`` to compare. By default, all.
        models : iterable of str, optional
            Values of ``model`` to compare. By default, only that of this trainer.
        top : TopologyLike, optional
            Topology for trajectory files that contain none.
        stride : int
            Interval between the frames to use.

        Returns
        -------
        pandas.DataFrame
            Indexed by architecture and balance: the held-out ``mcc`` and its ``error``, the macro
            averages ``precision``, ``recall`` and ``f1``, and the ``model``. A balancing method
            that removes a class is omitted with a warning.

        Raises
        ------
        InsufficientDataError
            If there are fewer than two classes, or a class has too few frames or blocks.
        IncompatibleDataError
            If the number of labels differs from the number of frames.

        Examples
        --------
        >>> table = ocx.ClassifierTrainer().compare(frames, labels, remedies=["weights", "smote"])
        >>> ocx.plot_remedies(table)
        """
        settings = product(models or [self.model], remedies)
        trainers = [
            replace(self, model=architecture, balance=balance, progress=False)
            for architecture, balance in settings
        ]
        data, labels = self.read(x, labels, top=top, stride=stride)
        split = self._split_frames(data, labels, blocks)
        rows = []
        for trainer in create_progress_bar(trainers, label="Comparing", show=self.progress):
            try:
                model = trainer._fit_split(data, labels, split)
            except InsufficientDataError as error:
                emit_warning(str(error))
                continue
            evaluation = model.evaluation
            means = evaluation.table.loc["macro average", ["precision", "recall", "f1"]]
            rows.append(
                (
                    trainer.model,
                    trainer.balance,
                    evaluation.mcc,
                    evaluation.mcc_error,
                    *means,
                    model,
                )
            )
        column_names = [
            "architecture",
            "balance",
            "mcc",
            "error",
            "precision",
            "recall",
            "f1",
            "model",
        ]
        return pd.DataFrame(rows, columns=column_names).set_index(column_names[:2])

    def read(
        self,
        x: SourceLike,
        labels: LabelsLike,
        *,
        top: TopologyLike | None = None,
        stride: int = 1,
    ) -> tuple[Trajectories, pd.Categorical]:
        """Compute the features and the labels in one pass over the frames, for reuse.

        Parameters
        ----------
        x : SourceLike
            One or more trajectories in time order, as accepted by `read_trajectories`.
        labels : LabelsLike
            One label per frame (None or NaN excludes the frame), the path of a table of labels,
            `Thresholds`, `InVolumes`, a list of OPS volumes, or a `TSDARModel`.
        top : TopologyLike, optional
            Topology for trajectory files that contain none.
        stride : int
            Interval between the frames to use.

        Returns
        -------
        data : Trajectories
            The features, which `fit` and `compare` accept as ``x``.
        labels : pandas.Categorical
            The class of each frame.

        Raises
        ------
        IncompatibleDataError
            If the number of labels differs from the number of frames.
        """
        rule = as_rule(labels)
        codes: list[np.ndarray] = []
        data = read_trajectories(
            x,
            self.features,
            top=top,
            stride=stride,
            progress=self.progress,
            choose=choose_classifier_features,
            observe=None if rule is None else lambda frames: codes.append(rule(frames)),
        )
        if rule is None:
            return data, convert_explicit_labels(
                cast("FrameValues | FilePath", labels), data.lengths, data.stride
            )
        return data, convert_rule_codes(rule, np.concatenate(codes))

    def _split_frames(
        self, data: Trajectories, labels: pd.Categorical, blocks: FrameValues | None
    ) -> Split:
        block_labels = None
        if blocks is not None:
            block_labels = align_with_frames(blocks, data.lengths, data.stride, "blocks").to_numpy()
        return split_frames(data, labels, block_labels, self.seed)

    def _fit_split(
        self, data: Trajectories, labels: pd.Categorical, split: Split
    ) -> ClassifierModel:
        names = [str(name) for name in labels.categories]
        codes = labels.codes[split.training].astype(int)
        z = data.x[split.training]
        scaler = Scaler.fit(z, data.columns)
        z = scaler(z)
        prior_scales = compute_prior_scales(z, codes, data.columns)
        balanced = balance_classes(self.balance, z, codes, names, self.seed)
        held_out_z = scaler(data.x[split.held_out])
        network, forest = None, None
        if self.model in ("tree", "forest"):
            from ops_committor_xai.models.classifier.trees import fit_forest

            forest = fit_forest(self.model, balanced, self.seed)
            outputs = probabilities = forest(held_out_z)
        else:
            options: dict[str, Any] = {
                "epochs": self.epochs,
                "seed": self.seed,
                "progress": self.progress,
            }
            network = fit_network(self.model, balanced, prior_scales, data.columns, **options)
            outputs = evaluate_network(network, held_out_z)
            probabilities = softmax(outputs, axis=1)

        rows = split.held_out
        truth = labels.codes[rows].astype(int)
        # A class-balanced background makes explanations compare a frame with all classes.
        rows_per_class = min(max(BACKGROUND_ROWS // len(names), 1), int(np.bincount(codes).min()))
        background = split.training[
            sample_rows_per_class(codes, rows_per_class, np.random.default_rng(self.seed))
        ]
        model = ClassifierModel(
            classes=labels.categories.tolist(),
            architecture=self.model,
            balance=self.balance,
            evaluation=Evaluation(
                names,
                rows,
                truth,
                split.blocks[rows],
                probabilities,
                split.unit,
                split.is_independent,
            ),
            forest=forest,
            network=network,
            columns=data.columns,
            scaler=scaler,
            output_names=names,
            background=data.x[background],
            features=data.features,
            notes=(*split.notes, *balanced.notes),
        )
        # No score of the evaluation depends on the calibration, so the frames remain held out.
        model.calibration = Calibration.fit(
            model.compute_log_probabilities(outputs.astype(float)),
            truth,
            np.bincount(labels.codes[labels.codes >= 0]),
            np.bincount(balanced.codes) * balanced.weights,
        )
        return model
