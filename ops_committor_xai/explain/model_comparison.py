"""Differences between the committor models of related systems, such as two mutants."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special
from scipy.cluster.hierarchy import DisjointSet

from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.explain.barrier_means import compute_barrier_means
from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.feature_matching import Translator, match_by_alignment, match_by_name
from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.utils.block_series import estimate_series_ratio
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.text_formatting import format_list
from ops_committor_xai.utils.uncertainty import Z_95, Estimate

_FALSE_POSITIVE_PROBABILITY = 0.05
_MAX_NAMED_FEATURES = 3
# A difference below this fraction of a feature's scale is round-off.
_RELATIVE_RESOLUTION = 1e-5
_DIFFERENCE_COLUMNS = ["reference", "value", "difference", "error", "low", "high", "significant"]
_TRANSFER_COLUMNS = [
    "loss",
    "own_loss",
    "constant_loss",
    "excess_loss",
    "error",
    "significant",
    "q_shift",
    "q_shift_error",
]


@dataclass(frozen=True, eq=False, repr=False)
class ModelComparison(DisplayMixin):
    """How each model differs from the first, as `compare_models` returns it.

    ``importance`` and ``transition_state`` are indexed by model and feature, with the most
    significant difference first. They have the ``reference`` value, the model's ``value``, their
    ``difference``, its ``error``, and its 95% interval from ``low`` to ``high``. ``significant``
    allows for the number of rows: identical systems have a 5% chance of any such row per table.

    Attributes
    ----------
    names : tuple of str
        The models. The first is the reference.
    importance : DataFrame
        Mean absolute Shapley values, in units of q, each over the model's own configurations.
    transition_state : DataFrame
        Each feature's mean at q = 0, with angles in radians, and the reference's ``spread`` there.
    transfer : DataFrame
        Indexed by model and shots: the model's held-out log ``loss`` per shot, the ``own_loss`` of
        those shots' model, the ``constant_loss``, and the ``excess_loss`` with its ``error``.
        ``q_shift`` is what must be added to the model's q to fit those shots. It measures the
        displacement of the dividing surface, however each system was sampled along it.
    notes : tuple of str
        Unmatched features, omitted parts, and models that are not reliable.
    """

    names: tuple[str, ...]
    importance: pd.DataFrame
    transition_state: pd.DataFrame
    transfer: pd.DataFrame
    notes: tuple[str, ...] = ()

    @property
    def finding(self) -> str:
        """The significant differences, in a few sentences."""
        return " ".join(
            sentence for name in self.names[1:] for sentence in self._iter_sentences(name)
        )

    def _iter_sentences(self, name: str) -> Iterator[str]:
        reference = self.names[0]
        for subject, table in (
            ("importance", self.importance),
            ("transition state", self.transition_state),
        ):
            if name not in table.index:
                continue
            rows = table.loc[[name]].droplevel(0)
            changes = [
                f"{feature} by {row['difference']:+.3g} ± {row['error']:.2g}"
                for feature, row in rows[rows["significant"]].iterrows()
            ]
            change = format_list(changes, _MAX_NAMED_FEATURES, "; ")
            yield f"From {reference} to {name}, the {subject} " + (
                f"changes for {change}." if changes else "shows no significant change."
            )
        if (reference, name) in self.transfer.index:
            row = self.transfer.loc[[(reference, name)]].iloc[0]
            shift = Estimate(row["q_shift"], row["q_shift_error"])
            if abs(shift.value) > Z_95 * shift.error:
                yield f"The dividing surface moves: on the shots of {name}, q is off by {shift}."
            else:
                yield (
                    f"The dividing surface shows no significant displacement ({shift} in q). A "
                    "shift along it can also come from incomplete sampling of a slow coordinate."
                )
        for model, shots in ((reference, name), (name, reference)):
            if (model, shots) in self.transfer.index:
                row = self.transfer.loc[[(model, shots)]].iloc[0]
                quality = "worse" if row["significant"] else "not significantly worse"
                excess_loss = Estimate(row["excess_loss"], row["error"])
                yield (
                    f"The model of {model} predicts the shots of {shots} {quality} than their own "
                    f"(excess log loss {excess_loss} per shot)."
                )

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        leading = self.importance.groupby(level=0).head(5)
        return [self.finding, *self.notes, leading.drop(columns=["low", "high"])]


def compare_models(
    explainers: Mapping[str, Explainer], *, topologies: Mapping[str, TopologyLike] | None = None
) -> ModelComparison:
    """Compare the committor models of mutants, ions or temperatures with the first of them.

    The errors assume that the models were trained on independent shots. Importances and
    transition states are averages over each explainer's configurations, so all systems should be
    sampled alike, for example from their transition paths.

    Parameters
    ----------
    explainers : mapping of str to Explainer
        Two or more explainers of committor models, each with its own shots. The first is the
        reference, whose feature names the result uses.
    topologies : mapping of str to topology, optional
        Each system's topology, to match residues and ions by sequence alignment. By default,
        features are matched by name, and a substituted residue by its number.

    Returns
    -------
    ModelComparison
        The differences in importance and in the transition state, and how well each model
        predicts the other's shots.

    Raises
    ------
    ValueError
        If there are fewer than two explainers, or ``topologies`` lacks one of their names.
    TypeError
        If a value is not an `Explainer` of a committor model.
    IncompatibleDataError
        If two models share no feature, or their states do not correspond.

    Examples
    --------
    >>> explainers = {name: ocx.analyze(f"{name}.shots").explainer for name in ("wt", "mutant")}
    >>> comparison = ocx.compare_models(explainers)
    >>> comparison.importance.loc["mutant"]
    """
    reference, *others = systems = _match_systems(explainers, topologies)
    notes = [note for system in systems for note in system.iter_notes(systems)]
    importance, shifts, transfer = {}, {}, {}
    for other in others:
        importance[other.name] = _compare_importances(reference, other)
        try:
            shifts[other.name] = _compare_transition_states(reference, other)
        except InsufficientDataError as error:
            notes.append(f"The transition state of {other.name} is not compared. {error}")
        for source, target in itertools.permutations((reference, other)):
            try:
                transfer[source.name, target.name] = _measure_transfer(source, target)
            except InsufficientDataError as error:
                notes.append(f"{source.name} is not tested on the shots of {target.name}. {error}")
    transfer_index = pd.MultiIndex.from_tuples(transfer, names=["model", "shots"])
    return ModelComparison(
        tuple(explainers),
        _concatenate_differences(importance),
        _concatenate_differences(shifts),
        pd.DataFrame([*transfer.values()], transfer_index, _TRANSFER_COLUMNS),
        tuple(notes),
    )


@dataclass(frozen=True)
class _System:
    """One model, with the translation of its feature names into the reference's."""

    name: str
    explainer: Explainer
    model: CommittorModel
    translate: Translator

    @property
    def column_names(self) -> list[str]:
        return [*map(self.translate, self.model.names)]

    def iter_notes(self, systems: Sequence[_System]) -> Iterator[str]:
        grade = self.model.validation.grade if self.model.validation else "untested"
        if grade != "good":
            yield (
                f"The model of {self.name} has the grade {grade!r}, so a difference may come from "
                "the model, not the system."
            )
        for other in systems[1:] if self is systems[0] else systems[:1]:
            other_names = set(other.column_names)
            groups = [
                c.group for c in self.model.columns if self.translate(c.name) not in other_names
            ]
            if groups:
                yield (
                    f"Features of {self.name} that {other.name} lacks, and that are held at their "
                    f"mean on its shots: {format_list([*dict.fromkeys(groups)], 6, '; ')}."
                )


def _match_systems(
    explainers: Mapping[str, Explainer], topologies: Mapping[str, TopologyLike] | None
) -> list[_System]:
    if not isinstance(explainers, Mapping) or len(explainers) < 2:
        raise ValueError(
            'explainers must map two or more names to explainers, like {"wild type": first, '
            '"mutant": second}.'
        )
    if topologies is not None and (missing := explainers.keys() - topologies.keys()):
        raise ValueError(f"topologies lacks {sorted(missing)}. Pass one for each explainer.")
    systems: list[_System] = []
    for name, explainer in explainers.items():
        if not (isinstance(explainer, Explainer) and isinstance(explainer.model, CommittorModel)):
            raise TypeError(
                f"explainers[{name!r}] must be Explainer(model, shots) with a committor model, or "
                f"the explainer of an Analysis, not {type(explainer).__name__}."
            )
        if not systems:
            systems.append(_System(name, explainer, explainer.model, str))
            continue
        reference = systems[0]
        if topologies is None:
            translate = match_by_name(explainer.model.names, reference.model.names)
        else:
            pair = (as_topology(topologies[key]) for key in (name, reference.name))
            translate = match_by_alignment(next(pair), next(pair), name)
        systems.append(_System(name, explainer, explainer.model, translate))
        _require_comparable(reference, systems[-1])
    return systems


def _require_comparable(reference: _System, other: _System) -> None:
    first, second = reference.model.state_names, other.model.state_names
    if len(first) != len(second) or (first != second and set(first) == set(second)):
        raise IncompatibleDataError(
            f"The states of {reference.name} are {list(first)}, and those of {other.name} are "
            f"{list(second)}. Train both with corresponding states= (--state), in the same order."
        )
    if set(reference.column_names).isdisjoint(other.column_names):
        raise IncompatibleDataError(
            f"{reference.name} and {other.name} share no feature: they have, for example, "
            f"{reference.model.names[0]!r} and {other.model.names[0]!r}. Train both on the same "
            "features, or pass topologies= to align their residues."
        )


def _compare_importances(reference: _System, other: _System) -> pd.DataFrame:
    """Rank both models on common units, which join the features that correlate in either.

    Otherwise the arbitrary choice between two correlated features would count as a difference.
    """
    units, scores = DisjointSet(), {}
    for system in (other, reference):
        ranking = system.explainer.importances.build_ranking("shap", "cluster", None)
        for name, groups, importance in ranking[["groups", "importance"]].itertuples():
            key = ("unit", system.translate(name))
            scores[key] = (system is reference, importance)
            for member in (key, *(("group", system.translate(group)) for group in groups)):
                units.add(member)
                units.merge(key, member)
    labels = {
        member: max(subset & scores.keys(), key=lambda key: (scores[key], key))[1]
        for subset in units.subsets()
        for member in subset
    }
    tables = []
    for system in (reference, other):
        importances = system.explainer.importances
        by = {group: labels["group", system.translate(group)] for group in importances.groups.names}
        table = importances.build_table("shap", importances.representative_indices, by)
        tables.append(table.rename(columns={"importance": "mean"}))
    scale = max(table["mean"].max() for table in tables)
    return _tabulate_differences(tables[0], tables[1], scale)


def _compare_transition_states(reference: _System, other: _System) -> pd.DataFrame:
    first = compute_barrier_means(reference.explainer.dataset, {})
    groups = {group: other.translate(group) for group in other.explainer.importances.groups.names}
    centers = {group: first["mean"][name] for group, name in groups.items() if name in first.index}
    second = compute_barrier_means(other.explainer.dataset, centers).rename(index=other.translate)
    table = _tabulate_differences(first, second, first["mean"].abs())
    return table.assign(spread=first["spread"])


def _tabulate_differences(
    first: pd.DataFrame, second: pd.DataFrame, scale: float | pd.Series
) -> pd.DataFrame:
    """Subtract the ``mean`` of the features in both tables, with a Bonferroni test of each."""
    resolution = _RELATIVE_RESOLUTION * pd.Series(scale, first.index) + np.finfo(float).tiny
    first, second = first.align(second, join="inner", axis=0)
    difference, error = second["mean"] - first["mean"], np.hypot(first["error"], second["error"])
    z = difference.abs() / np.maximum(error, resolution[first.index])
    threshold = -special.ndtri(_FALSE_POSITIVE_PROBABILITY / 2 / max(len(z), 1))
    interval = (difference - Z_95 * error, difference + Z_95 * error)
    columns = (first["mean"], second["mean"], difference, error, *interval, z > threshold)
    table = pd.DataFrame(dict(zip(_DIFFERENCE_COLUMNS, columns, strict=True)))
    return table.loc[z.sort_values(ascending=False, kind="stable").index]


def _concatenate_differences(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    names = ["model", "feature"]
    if tables:
        return pd.concat(tables, names=names)
    return pd.DataFrame(
        index=pd.MultiIndex.from_tuples([], names=names), columns=_DIFFERENCE_COLUMNS
    )


def _measure_transfer(source: _System, target: _System) -> tuple[float, ...]:
    """Test the model of ``source`` on the shots of ``target``, paired with their own model."""
    if (data := target.explainer.dataset.data) is None:
        raise InsufficientDataError("Its explainer has no shots. Pass Explainer(model, shots).")
    own, foreign = target.model.validate(data), _validate_translated(source, target, data)
    own, foreign = own.select_rows(foreign.rows), foreign.select_rows(own.rows)
    if not len(own.rows):
        raise InsufficientDataError("No shots are held out from both models.")
    excess = estimate_series_ratio(foreign.row_losses - own.row_losses, own.shots, own.blocks)
    is_worse = excess.value > Z_95 * excess.error
    shift = _estimate_q_offset(foreign)
    # The source's own offset is near 0, with the uncertainty of its surface q = 0.
    own_error = _estimate_q_offset(source.model.validation).error if source.model.validation else 0
    losses = (foreign.loss.value, own.loss.value, own.constant_loss, excess.value, excess.error)
    return (*losses, is_worse, shift.value, float(np.hypot(shift.error, own_error)))


def _estimate_q_offset(validation: Validation) -> Estimate:
    """Estimate the constant that must be added to q to match the last state's outcomes."""
    logits = special.logit(validation.probabilities[:, -1].clip(1e-9, 1 - 1e-9))
    counts, shots = validation.counts[:, -1], validation.shots

    def predict(offset: float) -> np.ndarray:
        return special.expit(logits + 2 * offset)

    if not 0 < counts.sum() < shots.sum():
        return Estimate(np.nan, np.inf)
    offset = optimize.brentq(lambda value: counts.sum() - shots @ predict(value), -30, 30)
    p = predict(offset)
    step = estimate_series_ratio(counts - shots * p, 2 * shots * p * (1 - p), validation.blocks)
    return Estimate(offset, step.error)


def _validate_translated(source: _System, target: _System, data: CommittorData) -> Validation:
    indices = pd.Index(target.column_names).get_indexer(pd.Index(source.column_names))
    x = np.where(indices >= 0, data.x[:, indices], source.model.background.mean(axis=0))
    translated = CommittorData(
        x, data.counts, source.model.columns, data.blocks, state_names=source.model.state_names
    )
    return source.model.validate(translated)
