"""The entry point for all explanations of a model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.explain import structure, views
from ops_committor_xai.explain.atoms.summary import (
    AtomSummary,
    compute_model_gradient,
    summarize_atoms,
)
from ops_committor_xai.explain.attributor import Attributor
from ops_committor_xai.explain.cross_validation import CrossValidationFolds
from ops_committor_xai.explain.dataset import ExplanationDataset
from ops_committor_xai.explain.explanation import build_explanation
from ops_committor_xai.explain.faithfulness import Faithfulness, compute_faithfulness
from ops_committor_xai.explain.formulas.distilling import Distiller
from ops_committor_xai.explain.formulas.formula import Distillation
from ops_committor_xai.explain.grouping import Level
from ops_committor_xai.explain.headline import Headline, select_headline
from ops_committor_xai.explain.importance import Importances, select_leading_groups
from ops_committor_xai.explain.relevance import (
    Shuffler,
    compute_combined_relevance,
    compute_single_relevance,
)
from ops_committor_xai.explain.reliability import build_reliability_table
from ops_committor_xai.explain.selection import build_selection_table
from ops_committor_xai.explain.selection_overlap import Consensus
from ops_committor_xai.frames.frames import FramesLike
from ops_committor_xai.io.sources import SourceLike
from ops_committor_xai.models.model import Model, ModelInput
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.sequences import ensure_list
from ops_committor_xai.utils.types import FilePath

if TYPE_CHECKING:
    from shap import Explanation

type StateLike = str | int | None
"""The name or index of a state. None selects the default."""


class Explainer:
    """Explain which features a model relies on, where, and how reliably.

    The explained output is q, the logit of each state, or a TS-DAR model's score. Most methods take
    ``by``, which defines one feature: a ``"column"``; a ``"group"``, such as the sine and cosine of
    an angle; a ``"family"``, such as the dihedrals about a bond; a ``"cluster"`` of correlated
    families; a ``"shell"`` of symmetry functions; or a dictionary from group names to labels.

    Parameters
    ----------
    model : Model
        Trained committor model, classifier or TS-DAR model.
    source : SourceLike or ModelInput, optional
        The rows to explain: shots, files, frames or a feature array. By default, the sample of
        training rows that is stored with the model.
    background : ModelInput, optional
        Up to 10,000 reference rows that attributions are relative to. By default, 50 of the stored
        training rows.
    states : StatesLike, optional
        States that shots are read with, as in `read_shots`.
    trust : bool
        Allow code that is stored in an OPS file to run.
    labels : array_like, optional
        True class of each row, for frames or features.
    blocks : array_like, optional
        Trajectory or block of each row, for standard errors and cross-validation. By default, the
        blocks of the shots, or else 50 blocks of consecutive rows.
    twin_correlation : float
        Minimum correlation between any two families of a cluster.
    seed : int, optional
        Seed for all sampling. None gives a different result on each run.
    progress : bool
        Show progress bars.

    Raises
    ------
    TypeError
        If `model` is not a trained model.
    ValueError
        If `source` is empty, or `background`, `labels` or `blocks` has an invalid size.

    Examples
    --------
    >>> model = ocx.CommittorTrainer().fit("tps.nc")
    >>> explainer = ocx.Explainer(model, "tps.nc")
    >>> ax = ocx.plot_ranking(explainer.ranking())
    """

    def __init__(
        self,
        model: Model,
        source: SourceLike | ModelInput | None = None,
        background: ModelInput | None = None,
        *,
        states: StatesLike | None = None,
        trust: bool = False,
        labels: ArrayLike | None = None,
        blocks: ArrayLike | None = None,
        twin_correlation: float = 0.95,
        seed: int | None = 0,
        progress: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(
                f"model must be a trained model, got {type(model).__name__}. Pass the result of a "
                "trainer's fit or of load_model."
            )
        source = model.background if source is None else source
        background = None if background is None else model.compute_inputs(background)
        self.model, self.progress = model, progress
        self.dataset = ExplanationDataset.read(
            model, source, labels, blocks, states=states, trust=trust, progress=progress
        )
        self._attributor = Attributor(model, background, seed, progress)
        self.importances = Importances(self._attributor, self.dataset, twin_correlation)
        self._seed = self._attributor.seed
        #: Models fitted without some rows, with those rows' indices. If set, they replace refits.
        self.folds: Sequence[tuple[Model, np.ndarray]] = ()

    @property
    def background(self) -> np.ndarray:
        """The raw features of the reference rows."""
        return self._attributor.background

    @property
    def methods(self) -> tuple[str, ...]:
        """The attribution methods that apply to this model."""
        return self._attributor.methods

    def shap(
        self,
        x: ModelInput | None = None,
        *,
        by: Level = "group",
        exact: bool = False,
        passes: int | None = None,
    ) -> Explanation:
        """Compute interventional Shapley values.

        They sum to the output minus the mean output of the background. ``error_std`` holds their
        standard errors, which are zero for linear models, trees and enumerated values.

        Parameters
        ----------
        x : ModelInput, optional
            Frames or raw features to explain. By default, all rows of the source.
        by : str or dict
            What counts as one feature. See `Explainer`.
        exact : bool
            Enumerate all coalitions, for up to 20 players.
        passes : int, optional
            Network passes per row. By default 3,000 to 12,000, with more for smaller networks, and
            as few as 1,200 for very many rows.

        Returns
        -------
        shap.Explanation
            Values of shape (n_rows, n_features), with a third axis if the model has several
            outputs.

        Raises
        ------
        ValueError
            If `passes` is not positive, or `exact` is set with more than 20 players.

        Examples
        --------
        >>> values = explainer.shap(ocx.read_paths("tps.nc")[0])
        >>> standard_errors = values.error_std
        """
        if passes is not None and passes < 1:
            raise ValueError(f"passes={passes} must be a positive number of network passes.")
        return self._explain_rows("shap", x, by, exact=exact, passes=passes)

    def lime(
        self,
        x: ModelInput | None = None,
        *,
        by: Level = "group",
        n_samples: int | None = None,
        width: float = 0.5,
    ) -> Explanation:
        """Compute local linear slopes, times each feature's difference from the background mean.

        Parameters
        ----------
        x : ModelInput, optional
            Frames or raw features to explain. By default, all rows of the source.
        by : str or dict
            What counts as one feature. See `Explainer`.
        n_samples : int, optional
            Model evaluations per row. By default 1,000, or four per feature if that is more.
        width : float
            Standard deviation of the perturbations, as a fraction of that difference.

        Returns
        -------
        shap.Explanation
            Values of shape (n_rows, n_features), with a third axis if the model has several
            outputs.

        Raises
        ------
        ValueError
            If `n_samples` is too small for the number of features, or `width` is not positive.
        """
        return self._explain_rows("lime", x, by, n_samples=n_samples, width=width)

    def lrp(
        self,
        x: ModelInput | None = None,
        *,
        by: Level = "group",
        rule: str = "epsilon",
        epsilon: float = 1e-9,
        gamma: float = 0.25,
    ) -> Explanation:
        """Compute layer-wise relevances.

        They sum to the output minus the output at the background mean.

        Parameters
        ----------
        x : ModelInput, optional
            Frames or raw features to explain. By default, all rows of the source.
        by : str or dict
            What counts as one feature. See `Explainer`.
        rule : {"epsilon", "gamma", "zplus"}
            Propagation rule. ``"gamma"`` favors the inputs whose contribution has the sign of the
            unit's change, and ``"zplus"`` counts only those.
        epsilon : float
            Stabilizer of the ε rule, which absorbs the relevance of nearly constant units.
        gamma : float
            Extra weight of the favored contributions in the γ rule.

        Returns
        -------
        shap.Explanation
            Values of shape (n_rows, n_features), with a third axis if the model has several
            outputs.

        Raises
        ------
        ValueError
            If the model is a tree ensemble, or `rule`, `epsilon` or `gamma` is invalid.
        """
        return self._explain_rows("lrp", x, by, rule=rule, epsilon=epsilon, gamma=gamma)

    def saliency(self, x: ModelInput | None = None, *, by: Level = "group") -> Explanation:
        """Compute the norm of the gradient with respect to each feature's standardized inputs.

        Parameters
        ----------
        x : ModelInput, optional
            Frames or raw features to explain. By default, all rows of the source.
        by : str or dict
            What counts as one feature. See `Explainer`.

        Returns
        -------
        shap.Explanation
            Values of shape (n_rows, n_features), with a third axis if the model has several
            outputs.

        Raises
        ------
        ValueError
            If the model is a tree ensemble.
        """
        return self._explain_rows("saliency", x, by)

    def ranking(
        self, method: str = "shap", *, by: Level = "cluster", state: StateLike = None
    ) -> pd.DataFrame:
        """Rank the features by their mean absolute attribution over up to 300 rows.

        Parameters
        ----------
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        by : str or dict
            What counts as one feature. See `Explainer`.
        state : str or int, optional
            Name or index of the state to explain, over the rows of that state. By default, all
            states count equally.

        Returns
        -------
        DataFrame
            A row per feature, in descending order of ``importance``. ``share`` is its fraction of
            the total. ``error`` combines the standard error between blocks (``sample_error``) with
            the spread of the ensemble (``ensemble_error``), both allowing for correlated rows.
            ``groups`` lists the feature's groups,
            and ``stand_ins`` the other families of its cluster.

        Warns
        -----
        CommittorWarning
            If the model predicts held-out shots no better than a constant.

        Examples
        --------
        >>> leading = explainer.ranking()[["importance", "error", "stand_ins"]].head()
        """
        if not getattr(getattr(self.model, "validation", None), "has_signal", True):
            emit_warning(
                "This model predicts held-out shots no better than a constant, so its ranking is "
                "noise. Collect more shots, or try other features."
            )
        return self.importances.build_ranking(method, by, self._resolve_state(state))

    def headline(self) -> Headline:
        """Select the leading features of the SHAP ranking whose lead survives resampling.

        Returns
        -------
        Headline
            The features that can be named, and whether the ranking has converged.

        Raises
        ------
        ValueError
            If the source has neither shots nor labels.

        Examples
        --------
        >>> headline = explainer.headline()
        >>> print(headline.features, headline.is_converged)
        """
        if self.dataset.data is None:
            raise ValueError(
                "headline() tests the ranking on held-out outcomes, but source has none. Give the "
                "Explainer shots, or labels=."
            )
        try:
            folds = self._cross_validation.folds
        except InsufficientDataError:
            folds = ()
        return select_headline(self.importances, folds)

    def by_region(
        self, method: str = "shap", *, by: Level = "cluster", barrier: float = 0.1
    ) -> pd.DataFrame:
        """Rank the features near each state (p > 0.9) and at the barrier.

        Parameters
        ----------
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        by : str or dict
            What counts as one feature. See `Explainer`.
        barrier : float
            A row is at the barrier if its largest probability is at most ½ + `barrier`.

        Returns
        -------
        DataFrame
            Importances indexed by (region, feature). Regions without rows are omitted.

        Raises
        ------
        InsufficientDataError
            If all regions are empty.
        ValueError
            If the model has no states, or `barrier` is not between 0 and 0.4.
        """
        return views.build_regional_table(self.importances, method, by, barrier)

    def along_path(
        self,
        path: ModelInput,
        method: str = "shap",
        *,
        by: Level = "cluster",
        state: StateLike = None,
    ) -> views.PathProfile:
        """Compute the attributions of each frame of a path.

        Parameters
        ----------
        path : ModelInput
            Consecutive frames, or their raw features.
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        by : str or dict
            What counts as one feature. See `Explainer`.
        state : str or int, optional
            Name or index of the state to explain. By default, the last state (B).

        Returns
        -------
        PathProfile
            The output and each feature's contribution, for `plot_path`.
        """
        x = self.model.compute_inputs(path)
        return views.compute_path_profile(
            self.importances, x, method, by, self.dataset.get_state_index(state)
        )

    def plane(
        self, features: Sequence[str] | None = None, *, state: StateLike = None
    ) -> views.Plane:
        """Project the shots and the model's p = ½ line on two feature groups.

        Parameters
        ----------
        features : sequence of str, optional
            One or two group names. By default, the two leading groups of the SHAP ranking.
        state : str or int, optional
            Name or index of the state to explain. By default, the last state (B).

        Returns
        -------
        Plane
            The projection, for `plot_plane`.

        Raises
        ------
        ValueError
            If the model has no states, or `features` are not groups of the model.
        """
        group_names = self.importances.groups.names
        if features is None:
            features = select_leading_groups(
                self.importances.build_ranking("shap", "cluster", None), 2
            )
        elif not 0 < len(set(features)) == len(features) <= 2 or set(features) - set(group_names):
            raise ValueError(
                f"features={features!r} must be two of the model's groups, such as "
                f"{group_names[:2]}."
            )
        return views.compute_plane(self.importances, features, self.dataset.get_state_index(state))

    def relevance(
        self, *, by: Level = "cluster", state: StateLike = None, max_rows: int = 5000
    ) -> pd.DataFrame:
        """Compute the increase in loss when each feature is shuffled between rows.

        Parameters
        ----------
        by : str or dict
            What counts as one feature. See `Explainer`.
        state : str or int, optional
            Count only the shots or labels of this state. By default, all count.
        max_rows : int
            Maximum number of rows to sample from the source.

        Returns
        -------
        DataFrame
            A row per feature, in descending order: the ``relevance`` as a fraction of the largest
            increase, its ``error``, and the ``loss`` per shot.

        Raises
        ------
        InsufficientDataError
            If the source has a single row, or no shot or label in `state`.
        """
        return compute_single_relevance(self._create_shuffler(by, state, max_rows), self.progress)

    def combined_relevance(
        self, *, by: Level = "cluster", exhaustive: bool = False, max_rows: int = 5000
    ) -> pd.DataFrame:
        """Compute the increase in loss as features are shuffled cumulatively, cheapest first.

        Parameters
        ----------
        by : str or dict
            What counts as one feature. See `Explainer`.
        exhaustive : bool
            Evaluate every feature at every step: N(N + 1)/2 evaluations instead of about 6 N.
        max_rows : int
            Maximum number of rows to sample from the source.

        Returns
        -------
        DataFrame
            A row per feature. ``relevance`` is the increase with that feature and all below it
            shuffled, as a fraction of the increase with all shuffled. ``n_intact`` features are
            then unshuffled. ``error`` and ``loss`` are as in `relevance`.

        Raises
        ------
        InsufficientDataError
            If the source has a single row.
        """
        shuffler = self._create_shuffler(by, None, max_rows)
        return compute_combined_relevance(shuffler, exhaustive, self.progress)

    def reliability(
        self,
        methods: Sequence[str] | None = None,
        *,
        by: Level = "group",
        noise: float = 0.5,
        n_rows: int = 60,
    ) -> pd.DataFrame:
        """Measure the robustness and the stability of each attribution method.

        Both are mean cosine similarities between two explanations of a row. For robustness, the
        second has Gaussian noise added to the row. For stability, it has another seed and
        background.

        Parameters
        ----------
        methods : sequence of str, optional
            Attribution methods. By default, all that apply to the model.
        by : str or dict
            What counts as one feature. See `Explainer`.
        noise : float
            Standard deviation of the noise, in standardized units.
        n_rows : int
            Maximum number of rows to sample from the source.

        Returns
        -------
        DataFrame
            A row per method: ``robustness`` and ``stability``, with standard errors.
        """
        return build_reliability_table(
            self.importances, self._resolve_methods(methods), by, noise, n_rows
        )

    def selection(
        self, method: str = "shap", *, by: Level = "cluster", state: StateLike = None
    ) -> pd.DataFrame:
        """Select the features whose mean attribution in a state is an outlier.

        Parameters
        ----------
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        by : str or dict
            What counts as one feature. See `Explainer`.
        state : str or int, optional
            Name or index of the state to explain. By default B, or every state if the model has
            several outputs.

        Returns
        -------
        DataFrame
            Each feature's mean attribution per state. ``relevant`` is true if a mean lies 1.5
            interquartile ranges beyond the quartiles and exceeds 2% of the largest.
        """
        return build_selection_table(self.importances, method, by, self._resolve_state(state))

    def consensus(
        self,
        methods: Sequence[str] | None = None,
        *,
        by: Level = "cluster",
        state: StateLike = None,
    ) -> Consensus:
        """Compare the features that several methods select.

        Parameters
        ----------
        methods : sequence of str, optional
            Attribution methods. By default, all that apply to the model.
        by : str or dict
            What counts as one feature. See `Explainer`.
        state : str or int, optional
            Name or index of the state to explain. By default B, or every state if the model has
            several outputs.

        Returns
        -------
        Consensus
            The selection of each method, and their overlap.
        """
        methods = self._resolve_methods(methods)
        return Consensus.from_selections(
            {name: self.selection(name, by=by, state=state) for name in methods}
        )

    def faithfulness(
        self, sizes: Sequence[int] = (1, 2, 3, 5, 8), method: str = "shap", *, by: Level = "cluster"
    ) -> Faithfulness:
        """Retrain on the k leading features, and evaluate on held-out rows.

        Parameters
        ----------
        sizes : sequence of int
            The values of k. The total feature count is always added.
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        by : str or dict
            What counts as one feature. See `Explainer`.

        Returns
        -------
        Faithfulness
            The held-out loss for each k, and the fraction of the gain that it keeps.

        Raises
        ------
        InsufficientDataError
            If no rows can be held out, or the remaining rows are too few to train on.
        ValueError
            If the model has no states, or a size is less than 1.
        """
        return compute_faithfulness(
            self.importances, self._cross_validation, sizes, method, by, self.progress
        )

    def distill(
        self, max_terms: int = 6, *, state: StateLike = None, exportable: bool = False
    ) -> Distillation:
        """Find the formula of each length that best approximates the model.

        Parameters
        ----------
        max_terms : int
            Maximum number of terms, from 1 to 20.
        state : str or int, optional
            The formula gives the odds of this state against all others. By default, the last (B).
        exportable : bool
            Use only distances, angles and dihedrals, which OpenMM and PLUMED can compute.

        Returns
        -------
        Distillation
            The formulas and their held-out losses.

        Raises
        ------
        InsufficientDataError
            If the model's output is constant, or no rows can be held out.
        IncompatibleDataError
            If `exportable` is set and the model has no such feature.

        Examples
        --------
        >>> formula = explainer.distill(max_terms=4, exportable=True).best
        >>> plumed_input = formula.to_plumed("rc")
        """
        index = self.dataset.get_state_index(state)
        distiller = Distiller(self.dataset, index, max_terms, exportable, self._seed)
        return distiller.distill(self._cross_validation, self.progress)

    def atom_importance(
        self, frame: FramesLike | FilePath, method: str = "shap", *, state: StateLike = None
    ) -> pd.DataFrame:
        """Distribute the importance of each family over the atoms that define it.

        Parameters
        ----------
        frame : FramesLike or path
            Frames or a structure file. Only the first frame is used.
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        state : str or int, optional
            Name or index of the state to explain, over the rows of that state. By default, all
            states count equally.

        Returns
        -------
        DataFrame
            A row per atom: ``name``, ``residue``, ``importance`` and ``residue_importance``.

        Raises
        ------
        IncompatibleDataError
            If the features refer to no atoms, or to atoms that `frame` does not have.
        UnsupportedSourceError
            If `frame` has no molecular topology.
        """
        importance = self.ranking(method, by="family", state=state)["importance"]
        topology = structure.read_structure(frame).topology
        return structure.build_atom_table(importance, self.model.columns, topology)

    def attribute_atoms(self, frames: FramesLike, *, state: StateLike = None) -> np.ndarray:
        """Compute how strongly q responds to each atom: the norm of ∂q/∂x.

        For a relaxation model, the gradient comes from running the relaxation backward, at three
        times its cost. It then excludes the motions that the constraints forbid.

        Parameters
        ----------
        frames : FramesLike
            Configurations with the model's topology.
        state : str or int, optional
            With more than two states, the one whose q is explained. By default, the last.

        Returns
        -------
        ndarray, shape (n_frames, n_atoms)
            The attributions, in 1/nm.

        Raises
        ------
        TypeError
            If the model is not a committor model.
        NoGradientError
            If it uses a feature that has no gradient.
        """
        gradient = compute_model_gradient(self.model, frames, self._get_state_name(state))
        return np.linalg.norm(gradient, axis=2)

    def summarize_atoms(
        self, frames: FramesLike, reference: Model | None = None, *, state: StateLike = None
    ) -> AtomSummary:
        """Sum the gradient of q by solute atom, by internal coordinate and by water.

        Parameters
        ----------
        frames : FramesLike
            At least 10 configurations, best near q = 0.
        reference : CommittorModel, optional
            Another model, whose gradient is projected out. What remains is what it lacks.
        state : str or int, optional
            With more than two states, the one whose q is explained. By default, the last.

        Returns
        -------
        AtomSummary
            The three tables, and a ``finding`` in words.

        Raises
        ------
        InsufficientDataError
            If there are fewer than 10 frames.
        UnsupportedSourceError
            If ``frames`` has no molecular topology.

        Examples
        --------
        >>> print(ocx.Explainer(relaxation_model).summarize_atoms(frames, structural_model))
        """
        return summarize_atoms(self.model, frames, reference, self._get_state_name(state))

    def write_pdb(
        self,
        path: FilePath,
        frame: FramesLike | FilePath,
        method: str = "shap",
        *,
        per: str = "atom",
        state: StateLike = None,
    ) -> Path:
        """Write a PDB file whose B-factors are the importances, scaled from 0 to 99.

        Parameters
        ----------
        path : path
            Output file, ending in ``.pdb``.
        frame : FramesLike or path
            Frames or a structure file. Only the first frame is used.
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.
        per : {"atom", "residue"}
            Whether an atom gets its own importance or the total of its residue.
        state : str or int, optional
            Name or index of the state to explain, over the rows of that state. By default, all
            states count equally.

        Returns
        -------
        Path
            The written file.

        Raises
        ------
        ValueError
            If `path` or `per` is invalid, or for the causes in `atom_importance`.
        """
        if per not in ("atom", "residue"):
            raise ValueError(f"per={per!r} is unknown. Use 'atom' or 'residue'.")
        frame = structure.read_structure(frame)
        table = self.atom_importance(frame, method, state=state)
        values = table["importance" if per == "atom" else "residue_importance"]
        return structure.write_b_factors(path, frame, values.to_numpy())

    def __repr__(self) -> str:
        return (
            f"<Explainer of {', '.join(self.model.output_names)}: {len(self.dataset):,} rows, "
            f"{len(self.importances.groups):,} groups, {len(self.background)} background rows>"
        )

    def _explain_rows(
        self, method: str, x: ModelInput | None, by: Level, **options: Any
    ) -> Explanation:
        x = self.dataset.x if x is None else self.model.compute_inputs(x)
        return build_explanation(
            self._attributor, method, x, self.importances.get_grouping(by), options
        )

    @cached_property
    def _cross_validation(self) -> CrossValidationFolds:
        return CrossValidationFolds.from_dataset(self.dataset, self._seed, self.folds)

    def _resolve_state(self, state: StateLike) -> int | None:
        return None if state is None else self.dataset.get_state_index(state)

    def _get_state_name(self, state: StateLike) -> str | None:
        index = self._resolve_state(state)
        return None if index is None else self.model.state_names[index]

    def _resolve_methods(self, methods: Sequence[str] | None) -> Sequence[str]:
        return ensure_list(methods) or self.methods

    def _create_shuffler(self, by: Level, state: StateLike, max_rows: int) -> Shuffler:
        units = self.importances.get_grouping(by)
        return Shuffler(self.dataset, units, self._resolve_state(state), max_rows, self._seed)
