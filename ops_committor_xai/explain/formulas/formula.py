"""A distilled formula, and the trade-off between length and held-out loss."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import openmm
import pandas as pd

from ops_committor_xai.explain.formulas import export, notation
from ops_committor_xai.explain.formulas.cv import FormulaCV
from ops_committor_xai.explain.formulas.expression import Expression
from ops_committor_xai.models.model import Model, ModelInput
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.types import QuantityLike

MIN_GAIN_FRACTION = 0.95


@dataclass(frozen=True, eq=False)
class Formula:
    """A short approximation of a model, in its named features and their original units.

    Its value is a q, for which (1 + tanh q) / 2 is the probability of `state`.

    Attributes
    ----------
    expression : Expression
        The terms and coefficients.
    model : Model
        The approximated model, which computes the features.
    state : str or None
        Name of the state. For a model without states it is None, and the value is the score.
    misassigned_fraction : float
        Fraction of the known frames inside the states for which the probability is on the wrong
        side of ½, or NaN if the shots came without such frames. Unless it is 0, the formula cannot
        be exported.
    """

    expression: Expression
    model: Model
    state: str | None
    misassigned_fraction: float = 0.0

    @property
    def n_terms(self) -> int:
        """The number of terms, excluding the constant."""
        return len(self.expression.products)

    @property
    def names(self) -> list[str]:
        """The names of the features in the formula."""
        return [column.name for column in self.expression.columns]

    @property
    def text(self) -> str:
        """The formula on one line. The printed constants are exact."""
        return f"{'q' if self.state else 'score'} = {notation.format_text(self.expression)}"

    @property
    def latex(self) -> str:
        """The formula for LaTeX's math mode."""
        symbol = "q" if self.state else r"\text{score}"
        return f"{symbol} = {notation.format_latex(self.expression)}"

    @property
    def exportable(self) -> bool:
        """Whether the formula uses only distances, angles and dihedrals."""
        return all(map(export.is_exportable, self.expression.columns))

    def q(self, x: ModelInput) -> np.ndarray:
        """Evaluate the formula.

        Parameters
        ----------
        x : ModelInput
            Frames, or the model's raw features.

        Returns
        -------
        ndarray, shape (n_rows,)
            The value of the formula.
        """
        columns = self.model.compute_inputs(x).astype(float).T
        return self.expression(dict(zip(self.model.names, columns, strict=True)))

    def committor(self, x: ModelInput) -> np.ndarray:
        """Compute the probability of `state`.

        Parameters
        ----------
        x : ModelInput
            Frames, or the model's raw features.

        Returns
        -------
        ndarray, shape (n_rows,)
            The value of (1 + tanh q) / 2.
        """
        return (1 + np.tanh(self.q(x))) / 2

    def check_states(self, frames: Mapping[str, ModelInput]) -> Formula:
        """Measure ``misassigned_fraction`` on frames inside the states, for shots that have none.

        Parameters
        ----------
        frames : Mapping[str, ModelInput]
            For the name of each state, frames from throughout that state, such as a plain run.

        Returns
        -------
        Formula
            A copy with the fraction on these frames, or the known one if that is larger.

        Raises
        ------
        ValueError
            If ``frames`` does not have frames of exactly the model's states.
        """
        is_wrong = {
            name: ~(self.q(x) * (1 if name == self.state else -1) > 0) for name, x in frames.items()
        }
        if set(is_wrong) != set(self.model.state_names) or not all(map(len, is_wrong.values())):
            raise ValueError(
                f"frames must map each of the states {list(self.model.state_names)} to at least "
                f"one frame, got the keys {list(frames)}."
            )
        fraction = np.concatenate(list(is_wrong.values())).mean()
        return replace(
            self, misassigned_fraction=float(np.fmax(fraction, self.misassigned_fraction))
        )

    def to_cv(self, name: str) -> FormulaCV:
        """Convert the formula to an OPS collective variable.

        Parameters
        ----------
        name : str
            Name of the CV.

        Returns
        -------
        FormulaCV
            A scalar CV whose value is the formula.

        Raises
        ------
        ValueError
            If the model was trained on a table, and cannot compute features from frames, or if the
            formula is on the wrong side of ½ inside a state.
        """
        self._require_correct_states()
        if self.model.features is None:
            raise ValueError(
                "This formula comes from a model of a table, so it cannot compute its features "
                "from frames. To make a CV, train the model on shots or frames with features=."
            )
        return FormulaCV(name, self.expression, self.model.features)

    def to_openmm(
        self, system: openmm.System, energy: str = "q", **parameters: QuantityLike
    ) -> openmm.Force:
        """Convert the formula to an OpenMM force, as `CommittorModel.to_openmm` does a model.

        Parameters
        ----------
        system : openmm.System
            Provides the particle count and the periodicity. It is not modified.
        energy : str
            OpenMM expression in q, in kJ/mol. By default q itself, for use in a ``CustomCVForce``.
        **parameters : QuantityLike
            Default values of the global parameters in `energy`.

        Returns
        -------
        openmm.Force
            The force, to be added to `system`.

        Raises
        ------
        ValueError
            If a feature has no gradient, or the formula is on the wrong side of ½ inside a state.
        IncompatibleDataError
            If `system` has another number of particles than the features.

        Examples
        --------
        >>> force = formula.to_openmm(system, "k*(q - q0)^2/2", k=50, q0=0)
        >>> index = system.addForce(force)
        """
        self._require_correct_states()
        return export.build_force(self.expression, self.model.features, system, energy, parameters)

    def to_plumed(self, label: str = "q") -> str:
        """Convert the formula to PLUMED input.

        Parameters
        ----------
        label : str
            Label of the action whose value is the formula.

        Returns
        -------
        str
            The actions, in PLUMED's default units.

        Raises
        ------
        ValueError
            If PLUMED cannot compute a feature, the formula is on the wrong side of ½ inside a
            state, or `label` is not a valid label.
        """
        self._require_correct_states()
        return export.format_plumed(self.expression, self.model.features, label)

    def _require_correct_states(self) -> None:
        if np.isnan(self.misassigned_fraction):
            raise InsufficientDataError(
                "The shots have no frames inside the states, so the formula may have the wrong "
                "sign there. Add an OPS file or new shots of the collector to the source, or use "
                "formula.check_states({state name: frames inside it, ...})."
            )
        if self.misassigned_fraction:
            raise ValueError(
                f"The formula of {self.n_terms} term(s) is on the wrong side of ½ for "
                f"{100 * self.misassigned_fraction:.3g}% of the frames inside the states, so it "
                "has a second q = 0 surface in a basin. Export a longer formula, such as "
                "distill(max_terms=8).best, or the model itself."
            )

    def __repr__(self) -> str:
        return self.text

    def _repr_latex_(self) -> str | None:
        # MathJax does not support all LaTeX escapes, so fall back to text for special characters.
        return f"${self.latex}$" if set("\\{}$^~%#&<").isdisjoint("".join(self.names)) else None


@dataclass(frozen=True, eq=False, repr=False)
class Distillation(DisplayMixin):
    """The best formula of each length. ``distillation[3]`` is the one with three terms.

    Attributes
    ----------
    formulas : tuple of Formula
        The formulas, in ascending order of length.
    table : DataFrame
        For each number of terms: the held-out ``loss`` per shot, and the fraction ``kept`` of the
        model's gain over a constant, with standard errors.
    model_loss, constant_loss : float
        Loss per shot of the model and of a constant, on the same held-out rows.
    notes : tuple of str
        How the held-out losses were obtained, and any caveats.
    """

    formulas: tuple[Formula, ...]
    table: pd.DataFrame
    model_loss: float
    constant_loss: float
    notes: tuple[str, ...]

    @property
    def best(self) -> Formula:
        """The shortest formula that keeps 95% of the gain, or else is within 1% of the maximum.

        Formulas on the wrong side of ½ inside a state are considered only if all of them are.
        """
        gain_fractions = self.table["kept"].fillna(0).to_numpy()
        is_correct = np.array([not formula.misassigned_fraction > 0 for formula in self.formulas])
        if is_correct.any():
            gain_fractions = np.where(is_correct, gain_fractions, -np.inf)
        threshold = (
            MIN_GAIN_FRACTION
            if gain_fractions.max() >= MIN_GAIN_FRACTION
            else gain_fractions.max() - 0.01
        )
        return self.formulas[int(np.argmax(gain_fractions >= threshold))]

    def __getitem__(self, n_terms: int) -> Formula:
        if not 1 <= n_terms <= len(self.formulas):
            raise IndexError(
                f"n_terms={n_terms} is out of range: there are formulas of 1 to "
                f"{len(self.formulas)} terms."
            )
        return self.formulas[n_terms - 1]

    def __iter__(self) -> Iterator[Formula]:
        return iter(self.formulas)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        lines = [
            f"{n} {'term keeps' if n == 1 else 'terms keep'} {row.kept:.1%} ± "
            f"{row.kept_error:.1%}:  {self[n].text}"
            + "  (wrong inside a state)"
            * (self[n].misassigned_fraction > 0)
            for n, row in enumerate(self.table.itertuples(), 1)
        ]
        return [*lines, *self.notes]
