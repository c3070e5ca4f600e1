"""Training of committor models on shot outcomes."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from openpathsampling.engines import DynamicsEngine
from torch import nn

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.io.source_types import Source, SourceOptions
from ops_committor_xai.io.sources import SourceLike, load_data, read_shots, resolve_sources
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.committor.censoring import Censoring
from ops_committor_xai.models.committor.examples import Examples, fit_to_examples, get_state_order
from ops_committor_xai.models.committor.fitting import (
    FitResult,
    FitTask,
    fit_by_descent,
    fit_by_evidence,
)
from ops_committor_xai.models.committor.intervals import (
    compute_design_effects,
    compute_q_scale,
    compute_relative_variance,
    estimate_unexplained_variance,
)
from ops_committor_xai.models.committor.model import CommittorModel, compute_member_variance
from ops_committor_xai.models.committor.novelty import Domain, compute_fingerprints
from ops_committor_xai.models.committor.presets import MAGNESIUM, REVIEW, NetworkPreset
from ops_committor_xai.models.committor.state_correction import (
    MAX_FRAMES_PER_STATE,
    correct_inside_states,
    measure_misclassification,
)
from ops_committor_xai.models.committor.validation import Validation
from ops_committor_xai.models.graph.fitting import choose_layout, fit_graph
from ops_committor_xai.models.model import BACKGROUND_ROWS
from ops_committor_xai.models.networks import Sum, evaluate_network
from ops_committor_xai.models.relaxation.candidates import Candidates, compute_inputs
from ops_committor_xai.models.relaxation.fitting import fit_relaxation
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.utils.progress import emit_warning
from ops_committor_xai.utils.splits import sample_rows
from ops_committor_xai.utils.types import FilePath

MIN_SHOTS = 20
MIN_CONFIGURATIONS = 5
_NETWORK_PRESETS = {"review": REVIEW, "magnesium": MAGNESIUM}
# These presets compute their own features, from the coordinates of the shots.
_COORDINATE_PRESETS = ("relaxation", "graph")
PRESETS = ("default", "linear", *_NETWORK_PRESETS, *_COORDINATE_PRESETS)


class CommittorTrainer:
    """Trainer of the reaction coordinate q that best predicts the outcomes of shots.

    The loss is the negative log-likelihood of the outcomes under p_B = (1 + tanh q) / 2, or under
    a softmax for more than two states.

    Parameters
    ----------
    features : FeaturesLike, optional
        Inputs of the model. By default they are chosen from the topology and the campaign.
    preset : str, NetworkPreset or torch.nn.Module
        ``"default"`` is a sparse linear model, plus a small network if the evidence supports
        one, and needs no tuning. ``"linear"`` has an L2 penalty. ``"review"`` and ``"magnesium"``
        are the large networks of two published studies. ``"relaxation"`` follows ``features``
        along a short trajectory from rest, as in `RelaxationCV`, and chooses among them and the
        times. ``"graph"`` is a message-passing network around the atoms of ``features``. A custom
        module maps standardized features to q, or to one logit per state for more than two states.
    link : {"tanh", "erfc"}
        With ``"erfc"``, p_B = erfc(-q) / 2, which is exact on a parabolic barrier.
    teacher : CommittorModel or "relaxation", optional
        Adds its predictions as soft labels, at the shooting points and at the ``frames`` of `fit`.
        ``"relaxation"`` first fits that preset, without the held-out shots. With a trained model,
        only shots that it has not seen can be held out.
    engine : DynamicsEngine, optional
        The OpenMM or toy engine of the relaxations. By default, that of the source.
    executor : Executor, Dask Client or int, optional
        Runs the relaxations. An integer starts that many processes.
    cache : path, optional
        File that keeps finished relaxations, so that an interrupted or repeated fit reuses them.
    seed : int or None
        The same seed and data give the same model. None uses fresh entropy.
    progress : bool
        Whether to show progress bars.

    Raises
    ------
    ValueError
        If ``preset`` or ``link`` is unknown.

    Examples
    --------
    >>> model = ocx.CommittorTrainer().fit("tps.nc")
    >>> print(model.validation.verdict)
    >>> linear_model = ocx.CommittorTrainer([phi, psi], preset="linear").fit(shots)
    """

    def __init__(
        self,
        features: FeaturesLike | None = None,
        preset: str | NetworkPreset | nn.Module = "default",
        *,
        link: str = "tanh",
        teacher: CommittorModel | Literal["relaxation"] | None = None,
        engine: DynamicsEngine | None = None,
        executor: ExecutorLike | None = None,
        cache: FilePath | None = None,
        seed: int | None = 0,
        progress: bool = True,
    ) -> None:
        if not isinstance(preset, NetworkPreset | nn.Module) and preset not in PRESETS:
            raise ValueError(
                f"preset={preset!r} (--preset) is unknown. Choose from {', '.join(PRESETS)}, or "
                "pass a NetworkPreset or a torch module."
            )
        if link not in likelihood.LINKS:
            raise ValueError(f"link={link!r} is unknown. Choose from {list(likelihood.LINKS)}.")
        if teacher is not None and preset == "relaxation":
            raise ValueError('teacher= does not apply to preset="relaxation". Omit one of them.')
        if not isinstance(teacher, CommittorModel | None) and teacher != "relaxation":
            raise ValueError(f'teacher must be a CommittorModel or "relaxation", got {teacher!r}.')
        if (engine, executor, cache) != (None,) * 3 and preset != "relaxation" and not teacher:
            raise ValueError(
                'engine=, executor= and cache= require preset="relaxation" or a teacher=, but '
                f"preset={preset!r}."
            )
        self.teacher = teacher
        self.features, self.engine, self.executor, self.cache = features, engine, executor, cache
        self.preset = NetworkPreset(module=preset) if isinstance(preset, nn.Module) else preset
        self.link, self.seed, self.progress = link, seed, progress

    def fit(
        self,
        source: SourceLike,
        states: StatesLike | None = None,
        trust: bool = False,
        *,
        frames: SourceLike | None = None,
        warm_start: CommittorModel | None = None,
        validate: bool = True,
    ) -> CommittorModel:
        """Train a model, and validate it on held-out blocks of shots.

        Parameters
        ----------
        source : SourceLike
            A file path, an OPS storage, `Shots`, `CommittorData`, or a list of them.
        states : StatesLike, optional
            OPS volumes or names of stored ones, with B last. Defaults to the states of ``source``.
        trust : bool
            Whether to execute code that is stored in an OPS file.
        frames : SourceLike, optional
            Frames without shots, which the ``teacher`` labels. Any source with coordinates.
        warm_start : CommittorModel, optional
            Earlier model with the same preset, link and features, which initializes the fit.
            ``source`` must contain both the old and the new shots.
        validate : bool
            Whether to test on held-out shots. If false, the default preset is a single fit,
            which is several times as fast, and ``model.validation`` is None.

        Returns
        -------
        CommittorModel
            The trained model.

        Raises
        ------
        InsufficientDataError
            If there are fewer than 20 shots or 5 configurations, or all shots reach one state.
        IncompatibleDataError
            If ``warm_start`` and the data have different features.
        ValueError
            If ``warm_start`` has another preset or link, or ``link="erfc"`` is used with more
            than two states.
        """
        if frames is not None and self.teacher is None:
            raise ValueError('frames= have no labels. Pass teacher="relaxation" to the trainer.')
        if self.preset in _COORDINATE_PRESETS or self.teacher is not None:
            if warm_start is not None:
                raise ValueError(
                    'warm_start does not apply to "relaxation", "graph" or a teacher. Omit it.'
                )
            options = SourceOptions(states, trust, progress=self.progress)
            sources = resolve_sources(source, options)
            if self.preset == "relaxation":
                return self._build_model(*self._fit_relaxation(sources, validate))
            unshot_sources = [] if frames is None else resolve_sources(frames, options)
            return self._build_model(
                *self._fit_examples(read_shots(sources), unshot_sources, validate)
            )
        features = self.features
        if features is None and warm_start is not None:
            features = warm_start.features
        data = load_data(source, features, states, trust, self.progress)
        if warm_start is not None:
            data = self._align_with_warm_start(data, warm_start)
        task = self._create_task(data, validate, warm_start)
        return self._build_model(task, self._run_task(task))

    def _fit_relaxation(self, sources: list[Source], validate: bool) -> tuple[FitTask, FitResult]:
        if any(source.has_shots for source in sources):
            shots = read_shots(sources)
            select_rows_with_shots(shots)  # Refuses too few shots before any dynamics runs.
            candidates = Candidates.choose(shots, self.features, self.engine, self.progress)
            data = candidates.compute(self.executor, self.cache, self.progress)
        else:
            data = load_data(sources, self.features)
        return fit_relaxation(self._create_task(data, validate))

    def _fit_examples(
        self, shots: Shots, unshot_sources: list[Source], validate: bool
    ) -> tuple[FitTask, FitResult]:
        """Fit the graph preset, or any preset with a teacher, on one split of the shots."""
        task, teacher = self._create_task(shots.featurize(self.features), validate), self.teacher
        is_graph, options = self.preset == "graph", (self.executor, self.cache, self.progress)
        layout = (
            choose_layout(shots, task.data, is_automatic=not self.features) if is_graph else None
        )
        is_seen = np.zeros(len(shots), dtype=bool)
        if isinstance(teacher, CommittorModel):
            is_seen = (
                teacher.find_training_rows(compute_inputs(teacher, shots.frames, *options)) >= 0
            )
        examples = Examples.from_shots(task, shots, is_seen).add_unshot_frames(
            unshot_sources, shots
        )
        if isinstance(teacher, str):
            candidates = Candidates.choose(shots, None if is_graph else self.features, self.engine)
            rows = np.setdiff1d(task.rows, examples.held_out)
            teacher_task = replace(
                task, data=candidates.compute(*options), rows=rows, validate=False
            )
            teacher = self._build_model(*fit_relaxation(teacher_task))
        if teacher is not None:
            order = get_state_order(teacher, shots.state_names)
            p = teacher.probabilities(compute_inputs(teacher, examples.frames, *options))
            examples = examples.add_soft_labels(p[:, order])
        if layout is not None:
            return fit_graph(task, shots, layout, examples)
        return task, fit_to_examples(task, examples, self._run_task)

    def _create_task(
        self, data: CommittorData, validate: bool, warm_start: CommittorModel | None = None
    ) -> FitTask:
        rows = np.union1d(select_rows_with_shots(data), np.flatnonzero(data.uncommitted))
        if self.link == "erfc" and len(data.state_names) > 2:
            raise ValueError(
                f'link="erfc" requires 2 states, got {len(data.state_names)}. Use link="tanh".'
            )
        generator = np.random.default_rng(self.seed)
        return FitTask(data, rows, self.link, generator, validate, warm_start, self.progress)

    def _run_task(self, task: FitTask) -> FitResult:
        if self.preset in _COORDINATE_PRESETS:
            raise ValueError(
                f"This call refits on a table of features, which preset={self.preset!r} cannot do. "
                "Use the default preset, with features=model.features."
            )
        if isinstance(self.preset, NetworkPreset):
            return fit_by_descent(task, self.preset)
        if self.preset in _NETWORK_PRESETS:
            return fit_by_descent(task, _NETWORK_PRESETS[self.preset])
        return fit_by_evidence(task, linear=self.preset == "linear")

    @property
    def _preset_name(self) -> str:
        return self.preset if isinstance(self.preset, str) else "custom"

    def _align_with_warm_start(
        self, data: CommittorData, warm_start: CommittorModel
    ) -> CommittorData:
        if (warm_start.preset, warm_start.link) != (self._preset_name, self.link):
            raise ValueError(
                f"warm_start has the preset {warm_start.preset!r} and the link "
                f"{warm_start.link!r}, but the trainer has {self._preset_name!r} and "
                f"{self.link!r}. Use the same settings, or omit warm_start."
            )
        if mismatched_names := sorted(set(data.names) ^ set(warm_start.names)):
            raise IncompatibleDataError(
                f"warm_start and these data differ in {len(mismatched_names)} feature(s), such as "
                f"{mismatched_names[0]!r}. Use the same features, or omit warm_start."
            )
        return data.select(warm_start.names).with_state_order(warm_start.state_names)

    def _build_model(self, task: FitTask, fit: FitResult) -> CommittorModel:
        data, notes = task.data, list(task.data.notes)
        x = data.x if len(task.rows) == len(data) else data.x[task.rows]
        validation = None
        if data.counts[fit.held_out].any():
            order = np.argsort(fit.held_out)
            validation = Validation.from_outputs(
                data, fit.held_out[order], fit.outputs[order], self.link
            )
            validation = replace(validation, of_training_data=True)
        elif task.validate:
            notes.append(
                "The model is not validated, because too few independent blocks of shots could "
                "be held out. Add shots from other paths."
            )
            emit_warning(notes[-1])
        if unused_names := [
            name for name, gain in zip(data.names, fit.scaler.gain, strict=True) if not gain
        ]:
            notes.append(
                f"{len(unused_names)} feature(s), such as {unused_names[0]!r}, are unused: "
                "each is constant or nearly constant, or an angle whose sine and cosine are used."
            )

        background = x[sample_rows(len(x), BACKGROUND_ROWS, task.generator)]
        interval_settings = _calibrate_intervals(task, fit, validation, background)
        fit, censoring = _correct_for_uncommitted_shots(task, fit)
        fit, misclassified_fraction = self._apply_state_samples(task, fit, x)
        return CommittorModel(
            columns=data.columns,
            features=data.features or (task.warm_start and task.warm_start.features),
            scaler=fit.scaler,
            network=fit.network,
            members=fit.members,
            surfaces=fit.parameter_sets,
            output_names=("q",) if task.n_outputs == 1 else data.state_names,
            state_names=data.state_names,
            background=background,
            notes=notes,
            preset=self._preset_name,
            link=self.link,
            n_shots=data.n_shots,
            validation=validation
            and replace(validation, misclassified_fraction=misclassified_fraction),
            domain=Domain.fit(x, fit.scaler, fit.network, background),
            seen=compute_fingerprints(data.x, fit.scaler),
            state_samples=data.state_samples and data.state_samples.thin(MAX_FRAMES_PER_STATE // 2),
            censoring=censoring,
            **interval_settings,
        )

    def _apply_state_samples(
        self, task: FitTask, fit: FitResult, x: np.ndarray
    ) -> tuple[FitResult, float]:
        """Correct the fit inside the states, and return its misclassified fraction there."""
        if task.data.state_samples is None or not task.with_members:
            return fit, 0.0
        samples = task.data.state_samples.thin(MAX_FRAMES_PER_STATE)
        # The other presets are defined by their architecture, so they are only checked.
        if self.preset not in ("default", "relaxation"):
            return fit, measure_misclassification(fit.network, fit.scaler, samples)
        correction, fraction = correct_inside_states(fit.network, fit.scaler, x, samples, task.link)
        if correction is None:
            return fit, fraction
        members = [Sum(member, correction) for member in fit.members]
        return replace(fit, network=Sum(fit.network, correction), members=members), fraction


def fit_without_validation(trainer: CommittorTrainer, data: CommittorData) -> CommittorModel:
    """Fit a model for internal evaluation, without progress bars, validation or intervals."""
    task = replace(trainer._create_task(data, validate=False), progress=False, with_members=False)
    return trainer._build_model(task, trainer._run_task(task))


def fit_with_folds(
    trainer: CommittorTrainer, data: CommittorData
) -> tuple[CommittorModel, list[tuple[CommittorModel, np.ndarray]]]:
    """Fit a model, and also return each cross-validation model with its held-out rows.

    The fold models are valid only for prediction: their other attributes are the full model's.
    """
    task = trainer._create_task(data, validate=True)
    fit = trainer._run_task(task)
    model, folds = trainer._build_model(task, fit), []
    for fold in fit.folds:
        fold_model = copy.copy(model)
        fold_model.scaler, fold_model.network = fold.scaler, fold.network.eval()
        fold_model.n_shots -= round(data.counts[fold.held_out].sum())
        folds.append((fold_model, fold.held_out))
    return model, folds


def select_rows_with_shots(data: CommittorData | Shots) -> np.ndarray:
    """Return the indices of rows with a finished shot, or raise `InsufficientDataError`."""
    rows = np.flatnonzero(data.counts.sum(axis=1) > 0)
    if data.n_shots < MIN_SHOTS or len(rows) < MIN_CONFIGURATIONS:
        raise InsufficientDataError(
            f"Too few shots to train on: {data.n_shots} finished, from {len(rows)} "
            f"configurations. At least {MIN_SHOTS} from {MIN_CONFIGURATIONS} are needed, and "
            "a few hundred are usual. Collect more."
        )
    reached_states = np.flatnonzero(data.counts.sum(axis=0))
    if len(reached_states) < 2:
        raise InsufficientDataError(
            f"All {data.n_shots} shots ended in one state, {data.state_names[reached_states[0]]}, "
            "so there is a single outcome and no fit is possible. Shoot from configurations nearer "
            "the barrier, and check the definitions of the states."
        )
    return rows


def _correct_for_uncommitted_shots(
    task: FitTask, fit: FitResult
) -> tuple[FitResult, Censoring | None]:
    # Internal fits are scored on committed shots, which the uncorrected fit predicts.
    if not (task.with_members and task.data.uncommitted.any()):
        return fit, None
    outputs = task.predict(fit.scaler, fit.network, task.rows)
    censoring = Censoring.fit(task.data, task.rows, outputs, task.link)
    network, *members = (
        censoring.correct_network(network, len(task.data.columns))
        for network in (fit.network, *fit.members)
    )
    return replace(fit, network=network, members=members), censoring


def _calibrate_intervals(
    task: FitTask, fit: FitResult, validation: Validation | None, background: np.ndarray
) -> dict[str, Any]:
    """Return the keywords of `CommittorModel` that widen its intervals to the observed error."""
    if not fit.members:
        return {}
    weight_variance = 0.0
    if validation is None:
        outputs = task.predict(fit.scaler, fit.network, task.rows)
        validation = Validation.from_outputs(task.data, task.rows, outputs, task.link)
    else:
        z = fit.scaler(background)
        q = likelihood.compute_q(evaluate_network(fit.network, z))
        weight_variance = compute_relative_variance(
            q, compute_member_variance(fit.members, z, q), task.link
        )
    unexplained = estimate_unexplained_variance(validation, weight_variance)
    return {
        "unexplained": unexplained,
        "q_scale": compute_q_scale(unexplained, task.link),
        "design_effects": compute_design_effects(validation, task.data.x, fit.scaler),
    }
