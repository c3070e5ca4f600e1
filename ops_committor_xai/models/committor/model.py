"""A trained committor model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats
from torch import nn

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.state_samples import StateSamples
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.committor.bayes.parameters import NetworkParameters
from ops_committor_xai.models.committor.censoring import Censoring
from ops_committor_xai.models.committor.novelty import Domain, compute_fingerprints, find_rows
from ops_committor_xai.models.committor.state_correction import compute_misclassified_fraction
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.models.differentiable import DifferentiableModel
from ops_committor_xai.models.model import ModelInput
from ops_committor_xai.models.networks import evaluate_network
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError


class CommittorModel(DifferentiableModel, DisplayMixin):
    """The reaction coordinate q and the committor p_B = (1 + tanh q) / 2, learned from shots.

    `CommittorTrainer.fit` and `load_model` return it. The prediction methods accept frames, a
    feature array, a DataFrame or `CommittorData`. With two states they return one value per
    frame, for the last state B. With more states they return one column per state.

    Parameters
    ----------
    state_names : iterable of str
        Names of the states, in the order of the counts.
    preset, link : str
        Settings of the trainer. ``preset`` is ``"custom"`` for a `NetworkPreset` or a module.
    n_shots : int
        Number of shots in the data.
    validation : Validation or None
        Results on held-out shots, or None if no shots were held out.
    domain : Domain
        Region of feature space that the training data cover.
    seen : ndarray, shape (n_rows, 3)
        Fingerprints of the rows of the training data.
    unexplained : float
        Variance of the true q that the features do not explain.
    q_scale : float
        Ratio of the center of an interval of q to the predicted q.
    design_effects : ndarray, shape (n_columns,), optional
        Factor by which correlation between rows raises the variance of each feature's effect.
    censoring : Censoring, optional
        The correction for shots that entered no state, which the networks include.
    state_samples : StateSamples, optional
        Features of frames inside the states, on which formulas are checked.
    surfaces : sequence of NetworkParameters
        Fitted parameters of the default or linear preset, which initialize a warm start.
    **shared
        Keywords of the base class: the columns, scaler, networks, features and notes.

    Examples
    --------
    >>> model = ocx.CommittorTrainer().fit("run.shots")
    >>> print(model.validation.verdict)
    >>> p_b = model.committor(frames)
    >>> model.save("model.ocx")
    """

    kind = "committor"
    cv_outputs = ("q", "committor", "uncertainty")

    def __init__(
        self,
        *,
        state_names: Iterable[str],
        preset: str,
        link: str,
        n_shots: int,
        validation: Validation | None,
        domain: Domain,
        seen: np.ndarray,
        unexplained: float = 0.0,
        q_scale: float = 1.0,
        design_effects: np.ndarray | None = None,
        censoring: Censoring | None = None,
        state_samples: StateSamples | None = None,
        surfaces: Sequence[NetworkParameters] = (),
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self._state_names = tuple(state_names)
        self.preset, self.link, self.n_shots = preset, link, n_shots
        self.validation = validation
        self._domain = domain
        self._training_fingerprints, self._unexplained_variance = seen, unexplained
        self._q_scale, self._censoring = q_scale, censoring
        self.design_effects, self.state_samples = design_effects, state_samples
        self.parameter_sets = tuple(surfaces)

    @property
    def state_names(self) -> tuple[str, ...]:
        """Names of the states, in the order of the counts. The last of two is B."""
        return self._state_names

    def q(self, x: ModelInput) -> np.ndarray:
        """Compute the reaction coordinate, which is 0 at the transition state and rises toward B.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.

        Returns
        -------
        ndarray, shape (n_frames,) or (n_frames, n_states)
            With more than two states, the q of each state against all others.
        """
        return _squeeze_single_output(likelihood.compute_q(self.compute_outputs(x)))

    def committor(self, x: ModelInput) -> np.ndarray:
        """Compute the probability p_B that a shot reaches B first.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.

        Returns
        -------
        ndarray, shape (n_frames,) or (n_frames, n_states)
            With more than two states, the committor of each state.
        """
        return self._compute_committor(self.compute_outputs(x))

    def probabilities(self, x: ModelInput) -> np.ndarray:
        """Compute the committor of every state, also for a two-state model.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.

        Returns
        -------
        ndarray, shape (n_frames, n_states)
            Each row sums to 1.
        """
        return likelihood.compute_probabilities(self.compute_outputs(x), self.link)

    def compute_log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Convert network outputs to the log committor of each state.

        Parameters
        ----------
        outputs : ndarray, shape (n_rows, n_outputs)
            Result of `compute_outputs`.

        Returns
        -------
        ndarray, shape (n_rows, n_states)
            Natural logarithms of the probabilities.
        """
        return likelihood.compute_log_probabilities(outputs, self.link)

    def interval(self, x: ModelInput, level: float = 0.95) -> np.ndarray:
        """Compute a credible interval of the committor.

        It covers the uncertainty of the weights, any outcome of the shots that entered no state
        and, where held-out shots reveal it, the variation of the committor that the features do
        not explain. It is unreliable for frames that `is_novel` flags.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.
        level : float
            Probability that the interval contains the true committor.

        Returns
        -------
        ndarray, shape (2, n_frames) or (2, n_frames, n_states)
            Lower and upper bounds.

        Raises
        ------
        ValueError
            If ``level`` is not between 0 and 1, or the model is a single network.
        """
        if not 0 < level < 1:
            raise ValueError(f"level={level} must be between 0 and 1, for example 0.95.")
        q, fitted_q, q_std = self._compute_q_and_std(self.compute_inputs(x))
        half_width = stats.t.ppf((1 + level) / 2, len(self.members)) * q_std
        center = self._q_scale * fitted_q
        values = np.array([center - half_width, center + half_width, fitted_q, q])
        link = self.link if q.shape[1] == 1 else "tanh"
        p = likelihood.compute_probabilities(values.reshape(-1, 1), link)[:, 1].reshape(
            values.shape
        )
        low, high = p[:2] if self._censoring is None else self._censoring.widen_bounds(p[:2], p[2])
        return _squeeze_single_output(np.array([np.minimum(low, p[3]), np.maximum(high, p[3])]))

    def uncertainty(self, x: ModelInput) -> np.ndarray:
        """Compute the standard error of the committor, as half the width of its 68% interval.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.

        Returns
        -------
        ndarray, shape (n_frames,) or (n_frames, n_states)
            Standard errors of `committor`.

        Raises
        ------
        ValueError
            If the model is a single network.
        """
        low, high = self.interval(x, 0.6827)
        return (high - low) / 2

    def is_novel(self, x: ModelInput) -> np.ndarray:
        """Flag the frames that lie outside the training data, where the model extrapolates.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.

        Returns
        -------
        ndarray of bool, shape (n_frames,)
            True where a feature is out of range or the frame is far from the training rows.
        """
        return self._domain.is_outside(self.compute_inputs(x), self.scaler, self.background)

    def predict(self, x: ModelInput, level: float = 0.95) -> pd.DataFrame:
        """Tabulate q, the committor, its interval and the novelty flag.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.
        level : float
            Probability that the interval contains the true committor.

        Returns
        -------
        DataFrame
            One row per frame, with ``q``, ``committor``, ``novel`` and, unless the model is a
            single network, ``low`` and ``high``. With more than two states, all columns but
            ``novel`` are repeated with each state's name as a suffix.
        """
        x = self.compute_inputs(x)
        outputs = self.compute_outputs(x)
        q = _squeeze_single_output(likelihood.compute_q(outputs))
        values = {"q": q, "committor": self._compute_committor(outputs)}
        if len(self.members) > 1:
            values["low"], values["high"] = self.interval(x, level)
        if len(self.state_names) > 2:
            values = {
                f"{label}_{state}": array[:, i]
                for i, state in enumerate(self.state_names)
                for label, array in values.items()
            }
        return pd.DataFrame({**values, "novel": self.is_novel(x)})

    def find_training_rows(self, x: ModelInput) -> np.ndarray:
        """Find each frame in the data that the model was fitted to.

        Parameters
        ----------
        x : ModelInput
            Frames, or feature values with one row per configuration.

        Returns
        -------
        ndarray of int, shape (n_frames,)
            Row indices in the training data, and -1 for frames that are not in it.
        """
        return find_rows(
            compute_fingerprints(self.compute_inputs(x), self.scaler), self._training_fingerprints
        )

    def validate(self, data: CommittorData) -> Validation:
        """Validate the model on the rows of ``data`` that have a held-out prediction.

        A training configuration uses the prediction that was made with its block held out, if
        there is one. A new configuration is omitted if its block contains a training
        configuration.

        Parameters
        ----------
        data : CommittorData
            Shot outcomes with the model's features and states.

        Returns
        -------
        Validation
            Results on the usable rows.

        Raises
        ------
        InsufficientDataError
            If no row has a held-out prediction.
        """
        data = data.with_state_order(self.state_names)
        outputs = self._remove_offsets(self.compute_outputs(data))
        training_rows = self.find_training_rows(data)
        is_usable = ~np.isin(data.blocks, data.blocks[training_rows >= 0])
        if self.validation is not None and self.validation.of_training_data:
            is_held_out = np.isin(training_rows, self.validation.rows)
            indices = np.searchsorted(self.validation.rows, training_rows[is_held_out])
            outputs[is_held_out] = self.validation.outputs[indices]
            is_usable |= is_held_out
        rows = np.flatnonzero(is_usable)
        if not data.counts[rows].any():
            raise InsufficientDataError(
                "The model was trained on all of these shots and holds no held-out predictions "
                "for them. Pass new shots, or fit it with validate=True."
            )
        validation = Validation.from_outputs(data, rows, outputs[rows], self.link)
        fractions = [self.validation.misclassified_fraction if self.validation else 0.0]
        if samples := data.select(self.names).state_samples:
            fractions.append(
                compute_misclassified_fraction(self.compute_outputs(samples.x), samples.labels)
            )
        return replace(validation, misclassified_fraction=max(fractions))

    def get_settings(self) -> dict[str, Any]:
        return {
            "state_names": self.state_names,
            "preset": self.preset,
            "link": self.link,
            "n_shots": self.n_shots,
            "validation": self.validation and self.validation.to_dict(),
            "domain": asdict(self._domain),
            "seen": self._training_fingerprints,
            "unexplained": self._unexplained_variance,
            "q_scale": self._q_scale,
            "design_effects": self.design_effects,
            "censoring": self._censoring and asdict(self._censoring),
            "state_samples": self.state_samples and asdict(self.state_samples),
            "surfaces": [asdict(parameters) for parameters in self.parameter_sets],
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any], **shared: Any) -> Self:
        """Restore a model from its stored settings.

        Parameters
        ----------
        settings : dict
            Result of `get_settings`.
        **shared
            Keywords of the base class.

        Returns
        -------
        CommittorModel
            The restored model.
        """
        names = {"state_names": tuple(settings["state_names"])}
        parts: dict[str, Any] = {
            "validation": settings["validation"] and Validation(**settings["validation"] | names),
            "domain": Domain(**settings["domain"]),
            "surfaces": [NetworkParameters(**parameters) for parameters in settings["surfaces"]],
        }
        for name, part_type in (("censoring", Censoring), ("state_samples", StateSamples)):
            parts[name] = settings.get(name) and part_type(**settings[name])
        return cls(**settings | parts, **shared)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        states = (" → " if len(self.state_names) == 2 else ", ").join(self.state_names)
        header = (
            f"<CommittorModel ({self.preset}): {states}, from {self.n_shots:,} shots and "
            f"{len(self.columns):,} features>"
        )
        return [
            header,
            self.validation.verdict if self.validation else "Not validated.",
            *self.notes,
        ]

    def _compute_committor(self, outputs: np.ndarray) -> np.ndarray:
        p = likelihood.compute_probabilities(outputs, self.link)
        return p[:, 1] if len(self.state_names) == 2 else p

    def _compute_q_and_std(self, x: np.ndarray) -> np.ndarray:
        """Compute q, the q of committed shots alone, and its standard deviation."""
        if len(self.members) < 2:
            raise ValueError(
                f"The {self.preset} preset is a single network, which has no uncertainty. Train "
                'with preset="default" or "linear".'
            )

        def compute_moments(z: np.ndarray) -> np.ndarray:
            outputs = self.evaluate_standardized(z)
            q = likelihood.compute_q(outputs)
            weight_variance = self._q_scale**2 * compute_member_variance(self.members, z, q)
            q_std = np.sqrt(weight_variance + self._unexplained_variance)
            return np.stack([q, likelihood.compute_q(self._remove_offsets(outputs)), q_std], axis=1)

        return self.scaler.apply_in_chunks(compute_moments, x).swapaxes(0, 1)

    def _remove_offsets(self, outputs: np.ndarray) -> np.ndarray:
        """Convert outputs to those that predict the committed shots alone."""
        return outputs if self._censoring is None else outputs - self._censoring.offsets


def compute_member_variance(
    members: Sequence[nn.Module], z: np.ndarray, q: np.ndarray
) -> np.ndarray:
    """Compute the mean squared deviation of the ``members``' q from ``q``, at the inputs ``z``."""
    squares = ((likelihood.compute_q(evaluate_network(member, z)) - q) ** 2 for member in members)
    return sum(squares, 0 * q) / max(len(members), 1)


def _squeeze_single_output(values: np.ndarray) -> np.ndarray:
    return values[..., 0] if values.shape[-1] == 1 else values
