"""A trained classifier of states."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np
import pandas as pd

from ops_committor_xai.models.classifier.calibration import Calibration
from ops_committor_xai.models.classifier.evaluation import Evaluation
from ops_committor_xai.models.model import ModelInput
from ops_committor_xai.models.state_model import StatesModel
from ops_committor_xai.utils.display import DisplayMixin

if TYPE_CHECKING:
    from ops_committor_xai.models.classifier.trees import Forest


class ClassifierModel(StatesModel, DisplayMixin):
    """A classifier of frames, as returned by `ClassifierTrainer.fit`.

    `Explainer` explains the logits of a network, and the probabilities of trees.

    Parameters
    ----------
    classes : sequence
        Class labels, in the order of the columns of `probabilities`.
    architecture : str
        The ``model`` of the trainer.
    balance : str
        The balancing method of the trainer.
    evaluation : Evaluation
        Scores on the held-out frames.
    forest : Forest, optional
        The trees, or None for a network.
    calibration : Calibration, optional
        Maps the model's scores to probabilities. Without it, they are returned unchanged.
    **model_options
        The ``columns``, ``scaler``, ``network``, ``output_names``, ``background``, ``features``
        and ``notes`` of every model.

    Examples
    --------
    >>> model = ocx.ClassifierTrainer().fit(frames, labels)
    >>> print(model.evaluation.mcc, model.predict(frames[:3]))
    >>> p_open = model.to_cv("p_open", column="open")
    """

    kind = "classifier"
    cv_outputs = ("probabilities",)

    def __init__(
        self,
        *,
        classes: Sequence[Hashable],
        architecture: str,
        balance: str,
        evaluation: Evaluation,
        forest: Forest | None = None,
        calibration: Calibration | None = None,
        **model_options: Any,
    ) -> None:
        super().__init__(**model_options)
        self.classes = np.array(classes)
        self.architecture = architecture
        self.balance = balance
        self.evaluation = evaluation
        self.forest = forest
        self.calibration = calibration

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        dimensions = f"{len(self.classes)} classes, {len(self.columns):,} features"
        header = f"<ClassifierModel ({self.architecture}, balance {self.balance}): {dimensions}>"
        return [header, *self.evaluation._get_display_parts(), *self.notes]

    @override
    def evaluate_standardized(self, z: np.ndarray) -> np.ndarray:
        return super().evaluate_standardized(z) if self.forest is None else self.forest(z)

    @override
    def compute_log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        if self.forest is None:
            return super().compute_log_probabilities(outputs)
        # A class that no tree votes for still has a nonzero probability.
        return np.log(outputs.clip(min=1e-3))

    def probabilities(self, x: ModelInput) -> np.ndarray:
        """Compute the calibrated probability of each class, at its frequency in the training data.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames, n_classes)
            Probabilities in the order of ``classes``.
        """
        outputs = self.compute_outputs(x)
        log_scores = self.compute_log_probabilities(outputs)
        if self.calibration is not None:
            return self.calibration(log_scores)
        return np.exp(log_scores) if self.forest is None else outputs

    def predict(self, x: ModelInput) -> np.ndarray:
        """Predict the class of each frame, with rare classes favored as ``balance`` favors them.

        The largest of `probabilities` would miss more frames of a rare class.

        Parameters
        ----------
        x : ModelInput
            Frames, feature values or trajectories, which are concatenated.

        Returns
        -------
        numpy.ndarray, shape (n_frames,)
            Elements of ``classes``.
        """
        return self.classes[self.compute_outputs(x).argmax(axis=1)]

    def impurity_importance(self) -> pd.Series:
        """Compute each feature group's fraction of the decrease in Gini impurity.

        Returns
        -------
        pandas.Series
            Fractions indexed by group, in descending order.

        Raises
        ------
        ValueError
            If the model is a network.
        """
        if self.forest is None:
            raise ValueError(
                f"impurity_importance requires trees, but the model is {self.architecture!r}. "
                "Train with model='tree' or 'forest', or use Explainer, which accepts any model."
            )
        groups = pd.Index([column.group for column in self.columns], name="group")
        fractions = pd.Series(self.forest.impurity, groups, name="impurity")
        return fractions.groupby("group").sum().sort_values(ascending=False)

    @override
    def get_settings(self) -> dict[str, Any]:
        return {
            "classes": self.classes.tolist(),
            "architecture": self.architecture,
            "balance": self.balance,
            "evaluation": asdict(self.evaluation),
            "forest": None if self.forest is None else asdict(self.forest),
            "calibration": None if self.calibration is None else asdict(self.calibration),
        }

    @classmethod
    @override
    def from_settings(cls, settings: dict[str, Any], **model_options: Any) -> Self:
        """Rebuild a model from the content of its file.

        Parameters
        ----------
        settings : dict
            The result of `get_settings`.
        **model_options
            The constructor keywords that all models have.

        Returns
        -------
        ClassifierModel
            The restored model.
        """
        settings = {**settings, "evaluation": Evaluation(**settings["evaluation"])}
        if settings.get("calibration") is not None:
            settings["calibration"] = Calibration(**settings["calibration"])
        if settings["forest"] is not None:
            from ops_committor_xai.models.classifier.trees import Forest

            settings["forest"] = Forest(**settings["forest"])
        return cls(**settings, **model_options)
