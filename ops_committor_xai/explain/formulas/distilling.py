"""Distillation of a model into formulas, and their evaluation on held-out shots."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from ops_committor_xai.explain.attributor import Attributor
from ops_committor_xai.explain.cross_validation import CrossValidationFolds, build_gain_table
from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.explain.formulas.export import is_exportable
from ops_committor_xai.explain.formulas.expression import Expression
from ops_committor_xai.explain.formulas.formula import Distillation, Formula
from ops_committor_xai.explain.formulas.search import Target, search_expressions
from ops_committor_xai.explain.grouping import Grouping
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.progress import create_progress_bar
from ops_committor_xai.utils.splits import sample_rows

MAX_TERMS = 20

_FITTED_ROWS = 2000
_SCREENED_ROWS = 48
# Beyond this q the probability is within 1e-7 of 0 or 1. Trees reach infinity.
_MAX_ABS_Q = 8.0
_MIN_STATE_ABS_Q = 1.5
# In each repair, misassigned frames in the states join the fitted rows, in this proportion.
_REPAIR_FRACTIONS = (0.02, 0.06, 0.2)


class Distiller:
    """Finds formulas for one state against the rest, or for a model's score."""

    def __init__(
        self, dataset: ExplanationDataset, state: int, max_terms: int, exportable: bool, seed: int
    ) -> None:
        if not 1 <= max_terms <= MAX_TERMS:
            raise ValueError(f"max_terms={max_terms} must be from 1 to {MAX_TERMS}.")
        self.dataset, self.state, self.max_terms, self.seed = dataset, state, max_terms, seed
        self._state_x, self._state_signs = self._collect_state_frames()
        self.is_allowed = np.array(
            [not exportable or is_exportable(c) for c in dataset.model.columns]
        )
        if not self.is_allowed.any():
            raise IncompatibleDataError(
                "exportable=True requires a distance, an angle or a dihedral, but the model has "
                "no such feature. Train it on DistancesCV, AnglesCV or DihedralsCV, or omit "
                "exportable=True."
            )

    def distill(self, cross_validation: CrossValidationFolds, progress: bool) -> Distillation:
        """Find formulas on all rows, and cross-validate by repeating the search in each fold."""
        dataset, model = self.dataset, self.dataset.model
        expressions = self._search_expressions(model, np.arange(len(dataset)), self.max_terms)
        if not expressions:
            raise InsufficientDataError(
                "The model's output is the same for every row, so there is no formula to find. "
                "Pass more varied rows to the Explainer, or train on more shots."
            )
        losses = []
        for fold in create_progress_bar(cross_validation.folds, label="formulas", show=progress):
            fold_expressions = self._search_expressions(fold.model, fold.train, len(expressions))
            x = dataset.x[fold.test]
            constant = np.full(len(x), self._fit_constant(fold.train))
            q = [expression(self._map_columns(x)) for expression in fold_expressions] or [constant]
            q += q[-1:] * (len(expressions) - len(q))
            q += [self._build_target(fold.model, x).q, constant]
            losses.append(self._compute_losses(np.column_stack(q), fold.test))

        formula_losses, model_losses, constant_losses = np.split(
            np.concatenate(losses), [-2, -1], axis=1
        )
        test_indices = cross_validation.test_indices
        shots = (
            self._get_counts(test_indices).sum(axis=1)
            if dataset.has_states
            else np.ones(len(test_indices))
        )
        table = build_gain_table(
            formula_losses,
            model_losses[:, 0],
            constant_losses[:, 0],
            shots,
            dataset.blocks[test_indices],
        )
        notes = [cross_validation.note]
        if model_losses.sum() >= constant_losses.sum():
            notes.append(
                "The model does no better than a constant, so these formulas mean nothing."
            )
        state = model.state_names[self.state] if dataset.has_states else None
        return Distillation(
            tuple(
                Formula(
                    expression,
                    model,
                    state,
                    self._compute_misassigned_fraction(expression),
                )
                for expression in expressions
            ),
            table.set_axis(pd.RangeIndex(1, len(table) + 1, name="terms")),
            float(model_losses.sum() / shots.sum()),
            float(constant_losses.sum() / shots.sum()),
            tuple(notes),
        )

    def _search_expressions(
        self, model: Model, row_indices: np.ndarray, max_terms: int
    ) -> list[Expression]:
        x = self.dataset.x[row_indices[sample_rows(len(row_indices), _FITTED_ROWS, self.seed)]]
        target, z = self._build_target(model, x), model.scaler(x)
        (usable_columns,) = np.nonzero(self.is_allowed & (np.ptp(z, axis=0) > 0))
        if not len(usable_columns) or np.ptp(target.q) < 1e-6:
            return []
        attributor = Attributor(model, None, self.seed, progress=False)
        screening_z = z[sample_rows(len(z), _SCREENED_ROWS, self.seed)]
        values = attributor(
            "shap", screening_z, Grouping.from_columns(model.columns, "column"), work=0
        )[0]
        order = usable_columns[
            np.argsort(-np.abs(values).mean(axis=(0, 2))[usable_columns], kind="stable")
        ]
        columns = [model.columns[index] for index in order]
        expressions = search_expressions(columns, self._map_columns(x), target, max_terms)
        state_rows = np.empty(0, int)
        for fraction in _REPAIR_FRACTIONS:
            masks = [self._find_misassigned(expression) for expression in expressions]
            if not np.any(masks):
                break
            wrong_rows = np.nonzero(masks)[1]
            picks = np.linspace(0, len(wrong_rows) - 1, 1 + int(fraction * len(x))).astype(int)
            state_rows = np.append(state_rows, wrong_rows[picks])
            signs = self._state_signs[state_rows]
            state_q = self._build_target(model, self._state_x[state_rows]).q
            q = np.append(target.q, signs * np.maximum(signs * state_q, _MIN_STATE_ABS_Q))
            all_values = self._map_columns(np.vstack([x, self._state_x[state_rows]]))
            repaired = search_expressions(columns, all_values, replace(target, q=q), max_terms)
            for index, (mask, candidate) in enumerate(zip(masks, repaired, strict=False)):
                if self._find_misassigned(candidate).sum() < mask.sum():
                    expressions[index] = candidate
            expressions += repaired[len(expressions) :]
        return expressions

    def _collect_state_frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the features of the known frames in states, and the sign that q must have."""
        dataset = self.dataset
        sources = (dataset.data, dataset.model) if dataset.has_states else ()
        parts = [part for source in sources if (part := getattr(source, "state_samples", None))]
        x = np.vstack([dataset.x[:0], *(part.x for part in parts)])
        labels = np.concatenate([np.empty(0, int), *(part.labels for part in parts)])
        return x, np.where(labels == self.state, 1, -1)

    def _compute_misassigned_fraction(self, expression: Expression) -> float:
        """Return NaN if the states are regions, but frames inside them are missing."""
        is_wrong = self._find_misassigned(expression)
        if is_wrong.any():
            return float(is_wrong.mean())
        return np.nan if self.dataset.is_from_shots and len(set(self._state_signs)) < 2 else 0.0

    def _find_misassigned(self, expression: Expression) -> np.ndarray:
        """Return whether each frame in a state is on the wrong side of q = 0."""
        values = {
            c.name: self._state_x[:, self.dataset.model.columns.index(c)]
            for c in expression.columns
        }
        return ~(self._state_signs * expression(values) > 0)

    def _map_columns(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.dataset.model.names, np.array(x.T, float, order="C"), strict=True))

    def _build_target(self, model: Model, x: np.ndarray) -> Target:
        outputs = model.compute_outputs(x)
        if not self.dataset.has_states:
            return Target(outputs[:, 0], is_score=True)
        log_p = model.compute_log_probabilities(outputs)
        log_p_other = special.logsumexp(np.delete(log_p, self.state, axis=1), axis=1)
        q = np.clip((log_p[:, self.state] - log_p_other) / 2, -_MAX_ABS_Q, _MAX_ABS_Q)
        return Target(q, n_shots=getattr(model, "n_shots", np.inf))

    def _get_counts(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the shots (other states, this state), or the probabilities if there are none."""
        dataset = self.dataset
        counts = (dataset.probabilities if dataset.data is None else dataset.data.counts)[
            row_indices
        ]
        state_counts = counts[:, self.state]
        return np.column_stack([counts.sum(axis=1) - state_counts, state_counts])

    def _fit_constant(self, row_indices: np.ndarray) -> float:
        if not self.dataset.has_states:
            return float(self.dataset.outputs[row_indices].mean())
        other_counts, state_counts = self._get_counts(row_indices).sum(axis=0) + 0.5
        return float(np.log(state_counts / other_counts) / 2)

    def _compute_losses(self, q: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Compute the loss of each row for each column of ``q``."""
        if not self.dataset.has_states:
            return (q - self.dataset.outputs[row_indices]) ** 2
        other_counts, state_counts = np.split(self._get_counts(row_indices), 2, axis=1)
        return -other_counts * special.log_expit(-2 * q) - state_counts * special.log_expit(2 * q)
