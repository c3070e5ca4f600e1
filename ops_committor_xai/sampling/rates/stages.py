"""Planning the stages of a run: learning the committor, then placing and moving the windows."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from ops_committor_xai.cvs.features import Features, FeaturesLike
from ops_committor_xai.cvs.scalars import CoordinateLike
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.io.rate_file import (
    FREE_WINDOW,
    STAY_WINDOW,
    ChainState,
    RateStore,
    Stage,
    concatenate_records,
)
from ops_committor_xai.sampling.rates.kinetics import Kinetics
from ops_committor_xai.sampling.rates.rounds import create_generator
from ops_committor_xai.sampling.rates.stored_excursions import (
    build_excursions,
    compare_probes,
    get_production_windows,
    select_production_rounds,
)
from ops_committor_xai.sampling.rates.windows import Windows, allocate_sampling
from ops_committor_xai.sampling.rates.worker import Coordinate, compute_recorded_values
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel

_LEARNING_FRACTION = 0.1
_MAX_LEARNING_SHOTS = 2000
_RELEARNING_FACTOR = 1.5
"""A frozen model is replaced if a larger budget allots this many times its shots to learning."""
_SEED_FRACTION = 0.15
_SEED_SHOT_LIMITS = (6, 32)
"""The range of the number of shots of each chain from the initial paths."""
_MIN_ROUNDS_TO_RESTART = 8
_N_INITIAL_WINDOWS = 10
_PILOT_FRACTION = 0.06
_MIN_PRODUCTION_ROUNDS = 4
_STAGE_GROWTH = 3
_N_DISCARDED_ROUNDS = 2
_MAX_OFFSET = 2.5
"""The distance in widths beyond which a chain's own configuration does not start a window."""
_INITIAL_STAY_LENGTH = 20
_DEFAULT_PLAIN_FRACTION = 0.15
_PLAIN_FRACTION_LIMITS = (0.04, 1.5)
_MIN_EXITS_PER_ROUND = 3
_MAX_STAY_PER_LIFETIME = 0.5


class StagePlanner:
    """Starts each stage from what the store holds, so that a resumed run plans alike.

    The first stage shoots from the initial paths. Up to two more improve the model, in evenly
    spaced windows. The model is then frozen, and each later stage moves the windows and lasts
    three times as long as all production before it.

    Attributes
    ----------
    coordinate : Coordinate
        The coordinate of the last stage.
    """

    def __init__(
        self,
        store: RateStore,
        coordinate: CoordinateLike | None,
        features: FeaturesLike | None,
        cvs: Features | None,
    ) -> None:
        self._store, self._features, self._cvs = store, features, cvs
        self._is_learned = coordinate is None
        self._path_points: list[list[int]] = store.metadata["path_points"]
        if coordinate is not None:
            ends = Coordinate(coordinate)(store.frames[self._path_points[0]])[[0, -1]]
            self.coordinate = Coordinate(coordinate, 1 if ends[1] > ends[0] else -1)
        elif store.model:
            from ops_committor_xai.models.files import load_model_from_bytes

            user_cvs = None if features is None else Features(features).cvs
            self.coordinate = Coordinate(load_model_from_bytes(store.model, user_cvs))  # type: ignore[arg-type]
        else:
            self.coordinate = Coordinate(None)
        if store.stages:
            last = store.stages[-1]
            stored = np.array(last.probe_values)
            if not compare_probes(stored, self._compute_probe_values(last.probe_points)).all():
                raise IncompatibleDataError(
                    "coordinate=, features= or cvs= give other values than when this run began. "
                    "Restore them, or pass a new path= (--out)."
                )

    def start_stage(self, total_shots: float, is_cost_in_frames: bool) -> None:
        """Append the next stage of a run that is expected to reach ``total_shots``."""
        store = self._store
        n_chains, n_shots = store.header["rates"]["n_chains"], len(store.shots) // 2
        learning_shots = min(_LEARNING_FRACTION * total_shots, _MAX_LEARNING_SHOTS)
        is_frozen = bool(store.stages) and store.stages[-1].n_discarded is not None
        if self._is_learned and learning_shots > _RELEARNING_FACTOR * n_shots:
            is_frozen = False
        model = self._fit_model() if store.stages and self._is_learned and not is_frozen else None
        if not store.stages or self.coordinate.source is None:
            self._start_seed_stage(int(_SEED_FRACTION * learning_shots / n_chains))
            return

        allocation = None
        if is_frozen and select_production_rounds(store):
            kinetics = Kinetics(build_excursions(store))
            allocation = allocate_sampling(kinetics, self._get_window_levels(), is_cost_in_frames)
        windows = allocation.windows if allocation else self._span_initial_paths()
        shots_per_round = n_chains * len(windows)
        n_rounds = int((learning_shots - n_shots) / shots_per_round)
        n_discarded, restarts = None, False
        if is_frozen or n_rounds < 2:
            n_earlier = len(select_production_rounds(store)) if is_frozen else 0
            n_rounds = max(
                _STAGE_GROWTH * n_earlier // n_chains,
                int(min(_PILOT_FRACTION * total_shots, _MAX_LEARNING_SHOTS) / shots_per_round),
                _MIN_PRODUCTION_ROUNDS,
            )
            n_remaining = math.ceil((total_shots - n_shots) / shots_per_round)
            if is_frozen and n_remaining < 1.5 * n_rounds:  # Too little is left for another stage.
                n_rounds = max(n_rounds, n_remaining)
            n_discarded = min(_N_DISCARDED_ROUNDS, min(n_rounds, n_remaining) // 3)
        elif self._is_learned and len(store.stages) == 1 and n_rounds >= _MIN_ROUNDS_TO_RESTART:
            n_rounds //= 4
        else:
            restarts = n_rounds >= _MIN_ROUNDS_TO_RESTART
        stay_lengths, exit_ranges = self._size_plain_runs(
            len(windows), allocation.plain_fractions if allocation else None
        )
        stage = Stage(
            asdict(windows),
            n_rounds,
            n_discarded,
            stay_lengths,
            [1, 1] if restarts else exit_ranges,
            restarts,
            *self._create_probes(store.chains[0]),
        )
        store.append_stage(stage, self._assign_points(windows), model)

    def _start_seed_stage(self, n_points: int) -> None:
        """Shoot from frames spread over the initial paths, whatever their q."""
        store, rng = self._store, create_generator(self._store)
        n_points = int(np.clip(n_points, *_SEED_SHOT_LIMITS))
        chains = []
        for chain in range(store.header["rates"]["n_chains"]):
            first, *interior, last = self._path_points[chain % len(self._path_points)]
            positions = (np.arange(n_points) + rng.random()) / n_points * len(interior)
            points = [interior[int(position)] for position in positions]
            plain_points = store.chains[chain].plain_points if store.chains else [first, last]
            chains.append(ChainState(points, [-1] * n_points, plain_points))
        windows = Windows(np.arange(2.0), np.zeros(2), np.zeros(2), np.zeros(n_points), 1.0)
        stay_lengths = [_INITIAL_STAY_LENGTH] * 2
        stage = Stage(
            asdict(windows), 1, None, stay_lengths, [1, 1], False, *self._create_probes(chains[0])
        )
        store.append_stage(stage, chains, None)

    def _fit_model(self) -> bytes | None:
        """Replace the coordinate with a model of all shots, unless they are too few."""
        try:
            model = _fit_committor(self._store.to_shots(), self._features)
        except InsufficientDataError:
            return None
        self.coordinate = Coordinate(model)
        return model.to_bytes()

    def _span_initial_paths(self) -> Windows:
        q = self.coordinate(self._store.frames[np.concatenate(self._path_points)])
        low, high = np.quantile(q, [0.02, 0.98]).tolist()
        return Windows.span_range(low, high, _N_INITIAL_WINDOWS)

    def _get_window_levels(self) -> np.ndarray:
        """Return q at the center of every production ensemble, after 0 for the free one."""
        stages = get_production_windows(self._store).values()
        return np.concatenate([[0.0], *(np.interp(w.centers, w.scale, w.knots) for w in stages)])

    def _assign_points(self, windows: Windows) -> list[ChainState]:
        """Start each window from its chain's nearest configuration, or else from any nearer one."""
        store, rng = self._store, create_generator(self._store)
        spare_points = [point for points in self._path_points for point in points[1:-1]]
        points = np.array([p for state in store.chains for p in state.points] + spare_points)
        lineages = [lineage for state in store.chains for lineage in state.lineages]
        lineages += [-1] * len(spare_points)
        offsets = np.abs(windows.compute_offsets(self.coordinate(store.frames[points])))
        n_own, chains = len(store.chains[0].points), []
        for index, state in enumerate(store.chains):
            scores = rng.gumbel(size=offsets.shape) - offsets**2 / 2
            own = slice(index * n_own, (index + 1) * n_own)
            is_near = offsets[own].min(axis=0) < _MAX_OFFSET
            rows = np.where(is_near, own.start + scores[own].argmax(axis=0), scores.argmax(axis=0))
            # Copies of a replica get distinct numbers, below those of new free excursions.
            numbers = np.sign(lineages)[rows] * np.arange(1, len(rows) + 1)
            chains.append(ChainState(points[rows].tolist(), numbers.tolist(), state.plain_points))
        return chains

    def _size_plain_runs(
        self, n_windows: int, fractions: np.ndarray | None
    ) -> tuple[list[int], list[int]]:
        """Choose the length of the plain runs from the last stage, and bound their exit counts."""
        store = self._store
        rounds = [record for record in store.rounds if record.stage == len(store.stages) - 1]
        segments = concatenate_records([record.segments for record in rounds])
        shot_frames = n_windows * segments["length"][segments["window"] >= 0].mean()
        stay_lengths, exit_ranges = [], []
        for state in range(2):
            own = segments[segments["start"] == state]
            exits = own[own["window"] == FREE_WINDOW]
            n_inside = own["length"][own["window"] == STAY_WINDOW].sum()
            # The length of a stay that makes a plain run as long as the shots of a round.
            full_length = shot_frames * n_inside / (n_inside + exits["length"].sum())
            length = max(
                full_length * (_DEFAULT_PLAIN_FRACTION if fractions is None else fractions[state]),
                _MIN_EXITS_PER_ROUND * n_inside / (len(exits) + 0.5),
            )
            length = np.clip(length, *np.multiply(full_length, _PLAIN_FRACTION_LIMITS))
            if n_transitions := np.count_nonzero(exits["end"] != state):
                length = min(length, _MAX_STAY_PER_LIFETIME * n_inside / n_transitions)
            stay_lengths.append(math.ceil(length))
            exit_ranges.append(math.ceil(1.5 * length * (len(exits) + 0.5) / n_inside))
        return stay_lengths, exit_ranges

    def _create_probes(self, chain: ChainState) -> tuple[list[int], list[list[float]]]:
        points = chain.points + chain.plain_points
        return points, self._compute_probe_values(points).tolist()

    def _compute_probe_values(self, points: list[int]) -> np.ndarray:
        return compute_recorded_values(self.coordinate, self._cvs, self._store.frames[points])


def _fit_committor(shots: Shots, features: FeaturesLike | None) -> CommittorModel:
    """Fit the model that orders the windows. Its errors cost efficiency, and cause no bias."""
    from ops_committor_xai.models.committor.trainer import CommittorTrainer, fit_without_validation

    return fit_without_validation(CommittorTrainer(progress=False), shots.featurize(features))
