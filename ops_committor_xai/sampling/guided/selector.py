"""Choosing shooting points near the model's transition state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import openpathsampling as paths

from ops_committor_xai.cvs.features import Features, FeaturesLike, as_features
from ops_committor_xai.cvs.volumes import find_containing_volumes, get_state_names
from ops_committor_xai.sampling.guided.logbook import GuidedRunState, get_logbook_path
from ops_committor_xai.sampling.guided.logbook_lookup import find_logbook
from ops_committor_xai.sampling.guided.outcomes import is_finite, predict_state_probabilities
from ops_committor_xai.sampling.guided.stock_serialization import StoredAsStock
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.types import FilePath

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel
    from ops_committor_xai.models.model import ModelInput

_MAX_CACHED_PATHS = 32


@dataclass(frozen=True)
class PathEvaluation:
    """One model's features, predictions and weights for each frame of one path."""

    ids: tuple[int, ...]
    x: np.ndarray
    probabilities: np.ndarray
    weights: np.ndarray
    finite: bool


class CommittorSelector(paths.ShootingPointSelector, StoredAsStock):
    """Select shooting points where the model predicts a committor near ½.

    A frame's weight is max(floor, 1 / (1 + (q / width)²)). It is 0 at the two ends of a path and
    inside a state, and 1 elsewhere while there is no model. With more than two states, q is half
    the logit of the most probable state, or 0 if none has a majority.

    Parameters
    ----------
    features : FeaturesLike or None
        Inputs of the model. None uses the features of ``model``.
    model : CommittorModel, optional
        Initial model.
    states : sequence of Volume, optional
        The states. By default the scheme or the hook takes them from the network.
    width : float
        Value of q at which the weight is ½. A larger one explores more, and gives fewer transition
        paths.
    floor : float
        Minimum weight, which keeps a wrong model from trapping the run.
    seed : int, optional
        Seed of the selection. By default OPS's generator is used.

    Attributes
    ----------
    logbook : GuidedRunState
        The model, and the shots that it is trained on.
    learning : bool
        Whether a hook may still replace the model.

    Examples
    --------
    >>> system = ocx.alanine_dipeptide()
    >>> selector = ocx.CommittorSelector([ocx.DihedralsCV("dihedrals", system.topology)])
    """

    stock_class = paths.UniformSelector

    def __init__(
        self,
        features: FeaturesLike | None,
        model: CommittorModel | None = None,
        states: Sequence[paths.Volume] | None = None,
        *,
        width: float = 0.25,
        floor: float = 0.01,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not (0 < floor <= 1 and width > 0):
            raise ValueError(
                "width must be positive and floor above 0 and at most 1, so that every frame has "
                f"weight. Got width={width} and floor={floor}."
            )
        if features is None and (features := getattr(model, "features", None)) is None:
            raise ValueError(
                "features=None requires a model that stores its features. Pass Features, such as "
                "Features([DihedralsCV('dihedrals', topology)])."
            )
        self.logbook = GuidedRunState(as_features(features))
        self.states = None if states is None else list(states)
        self.width, self.floor = width, floor
        self.learning = False
        self._evaluation_cache: dict[tuple[Any, ...], PathEvaluation] = {}
        if model is not None:
            self.model = model
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    @classmethod
    def from_campaign(
        cls, path: FilePath, cvs: Iterable[paths.CollectiveVariable] | None = None, **options: Any
    ) -> CommittorSelector:
        """Create a selector with the final model and shots of a guided run.

        Parameters
        ----------
        path : path
            The campaign's file. Its logbook is read, from inside it or from next to it.
        cvs : iterable of CollectiveVariable, optional
            User-defined CVs among the features, which are stored by name only.
        **options
            Keywords of `CommittorSelector`.

        Returns
        -------
        CommittorSelector
            A selector that resumes the run.

        Raises
        ------
        FileNotFoundError
            If the campaign has no logbook.
        """
        if (store := find_logbook(path)) is None:
            raise FileNotFoundError(
                f"{path} holds no logbook, and there is no {get_logbook_path(path)}. A run with "
                "CommittorTrainingHook writes one. Without it, train on the steps with "
                "CommittorTrainer().fit."
            )
        logbook = GuidedRunState.from_store(store, cvs)
        selector = cls(logbook.features, **options)
        selector.logbook = logbook
        return selector

    @property
    def features(self) -> Features:
        """The inputs of the model."""
        return self.logbook.features

    @property
    def model(self) -> CommittorModel | None:
        """The current model, or None. Replace it between steps only."""
        return self.logbook.model

    @model.setter
    def model(self, model: CommittorModel | None) -> None:
        self.logbook.replace_model(model, given=True)

    @property
    def default_name(self) -> str:
        return "CommittorSelector"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of the stock ``UniformSelector``, as which OPS stores this selector."""
        return {"pad_start": 1, "pad_end": 1}

    def evaluate_path(self, trajectory: paths.Trajectory) -> PathEvaluation:
        """Evaluate all frames of a path. The result is cached until the model changes.

        Parameters
        ----------
        trajectory : Trajectory
            The path.

        Returns
        -------
        PathEvaluation
            Features ``x``, state ``probabilities`` and ``weights`` per frame.
        """
        ids = tuple(frame.__uuid__ for frame in trajectory.iter_proxies())
        model = id(self.model), self.logbook.schedule.version
        key = ids, model, self.width, self.floor, len(self.states or ())
        evaluation = self._evaluation_cache.pop(key, None) or self._evaluate_frames(
            trajectory, ids, exclude_ends=True
        )
        self._evaluation_cache[key] = evaluation
        if len(self._evaluation_cache) > _MAX_CACHED_PATHS:
            del self._evaluation_cache[next(iter(self._evaluation_cache))]
        return evaluation

    def f(self, snapshot: paths.BaseSnapshot, trajectory: paths.Trajectory | None = None) -> float:
        """Return the selection weight of one frame.

        Parameters
        ----------
        snapshot : Snapshot
            The frame.
        trajectory : Trajectory, optional
            Path that contains the frame. Its two ends have weight 0.

        Returns
        -------
        float
            The unnormalized weight.
        """
        if (
            trajectory is not None
            and snapshot.__uuid__ in (evaluation := self.evaluate_path(trajectory)).ids
        ):
            return float(evaluation.weights[evaluation.ids.index(snapshot.__uuid__)])
        return float(
            self._evaluate_frames(paths.Trajectory([snapshot]), (), exclude_ends=False).weights[0]
        )

    def _biases(self, trajectory: paths.Trajectory) -> list[float]:
        return self.evaluate_path(trajectory).weights.tolist()

    def pick(self, trajectory: paths.Trajectory) -> int:
        """Draw a frame with probability proportional to its weight.

        Parameters
        ----------
        trajectory : Trajectory
            The path.

        Returns
        -------
        int
            Index of the frame.

        Raises
        ------
        ValueError
            If no frame lies between the states.
        """
        weights = self.evaluate_path(trajectory).weights
        if not weights.any():
            raise ValueError(
                f"None of this path's {len(weights)} frames lies between the states, so there is "
                "no shooting point. Save frames more often, or make the states smaller."
            )
        return int(self._rng.choice(len(weights), p=weights / weights.sum()))

    def probability_ratio(
        self,
        snapshot: paths.BaseSnapshot,
        old_trajectory: paths.Trajectory,
        new_trajectory: paths.Trajectory,
        new_snapshot: paths.BaseSnapshot | None = None,
    ) -> float:
        """Compute the shooting point's selection probability on the new path over the old.

        Parameters
        ----------
        snapshot : Snapshot
            Shooting point on the old path.
        old_trajectory, new_trajectory : Trajectory
            The current path and the trial.
        new_snapshot : Snapshot, optional
            Shooting point on the new path. By default ``snapshot``.

        Returns
        -------
        float
            The ratio. It is 0 for a trial with NaN coordinates, which OPS would accept.
        """
        old_probability = self.probability(snapshot, old_trajectory)
        if old_probability == 0 or not self.evaluate_path(new_trajectory).finite:
            return 0.0
        shooting_snapshot = snapshot if new_snapshot is None else new_snapshot
        return self.probability(shooting_snapshot, new_trajectory) / old_probability

    def _evaluate_frames(
        self, trajectory: paths.Trajectory, ids: tuple[int, ...], exclude_ends: bool
    ) -> PathEvaluation:
        states = self.states or ()
        frames = list(trajectory)
        is_selectable = np.array([not find_containing_volumes(states, frame) for frame in frames])
        if exclude_ends:
            is_selectable[[0, -1]] = False
        x = self.features.compute(trajectory)
        is_valid = np.isfinite(x).all(axis=1)
        weights = np.ones(len(x))
        probabilities = np.full((len(x), 1), np.nan)
        if self.model is not None and is_valid.any():
            predicted = self._predict(x[is_valid], [frames[i] for i in np.flatnonzero(is_valid)])
            probabilities = np.full((len(x), predicted.shape[1]), np.nan)
            probabilities[is_valid] = predicted
            is_valid = np.isfinite(probabilities).all(axis=1)
            max_probabilities = probabilities.max(axis=1).clip(0.5, 1 - 1e-12)
            weights = 1 / (1 + (np.arctanh(2 * max_probabilities - 1) / self.width) ** 2)
        weights = np.where(is_valid, np.fmax(weights, self.floor), self.floor) * is_selectable
        # Any weights leave the ensemble unchanged, so only NaN coordinates invalidate a trial.
        suspect_indices = [0, -1, *np.flatnonzero(~is_valid)]
        finite = all(is_finite(frames[index]) for index in suspect_indices)
        if finite and not is_valid[is_selectable].all():
            emit_warning(
                "A path has frames whose features or committor are NaN. They get the minimum "
                "selection weight, and are not learned from."
            )
        return PathEvaluation(ids, x, probabilities, weights, finite)

    def _predict(self, x: np.ndarray, frames: list[paths.BaseSnapshot]) -> np.ndarray:
        """Predict state probabilities (n_frames, n_states), in the order of ``states``."""
        model, names = self.model, self.features.names
        assert model is not None
        model_names = list(getattr(model, "names", names))
        inputs: ModelInput = x
        if model_names != names:
            index_by_name = {name: i for i, name in enumerate(names)}
            if all(name in index_by_name for name in model_names):
                inputs = x[:, [index_by_name[name] for name in model_names]]
            elif model.features is not None:
                inputs = frames
            elif model_names != [f"x{i}" for i in range(len(names))]:
                raise IncompatibleDataError(
                    f"The model takes {model_names[:4]}…, but the selector's features are "
                    f"{names[:4]}… Pass the selector the features that the model was trained on."
                )
        return predict_state_probabilities(model, inputs, get_state_names(self.states or ()))
