"""Umbrella windows in r and s6, shots from the saddle, guided TPS, and shots from its paths."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openpathsampling as paths
import pandas as pd

from ops_committor_xai.analysis.crossings import measure_crossings
from ops_committor_xai.analysis.mechanisms import describe_paths
from ops_committor_xai.analysis.profiles import free_energy
from ops_committor_xai.analysis.reweighting import reweight
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.geometry import DistancesCV
from ops_committor_xai.cvs.hydration_shell import HydrationShellCV
from ops_committor_xai.cvs.scalars import compute_cv_values
from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.io.paths import TransitionPaths, read_paths
from ops_committor_xai.io.sources import read_shots
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.sampling.guided.scheme import GuidedShootingMoveScheme
from ops_committor_xai.sampling.guided.selector import CommittorSelector
from ops_committor_xai.systems.magnesium import (
    ION,
    LIGAND,
    ExchangeAtoms,
    MagnesiumRNA,
    magnesium_rna,
)
from ops_committor_xai.systems.system import System
from ops_committor_xai.utils.atomic_files import replace_atomically
from ops_committor_xai.workflows.studies.data import StudyData, get_source_paths, tabulate_stages
from ops_committor_xai.workflows.studies.stages import StageRunner

MECHANISMS = {"direct": (0.0, np.radians(85)), "indirect": (np.radians(85), np.pi)}
R_BINS = np.arange(0.175, 0.47, 0.01)
LAMBDA_BINS = np.arange(-0.2, 1.7, 0.06)

# r and s6 in nm, their stiffnesses in kJ/mol/nm², and samples 0.1 ps apart.
_WINDOWS = [
    *((r, 1.335, 50_000, 4000, 80) for r in np.arange(0.186, 0.29, 0.012)),  # the ligand leaves
    *((r, s6, 20_000, 20_000, 80) for r in (0.298, 0.32, 0.342) for s6 in (1.275, 1.3, 1.325)),
    *((r, s6, 60_000, 60_000, 80) for r in (0.26, 0.275, 0.29, 0.305) for s6 in (1.27, 1.285, 1.3)),
    *((0.36, s6, 4000, 50_000, 80) for s6 in np.arange(1.168, 1.28, 0.012)),  # the water enters
    *((r, 1.17, 3000, 0, 150) for r in (0.39, 0.44)),  # the outer sphere
    *((r, 1.18, 30_000, 4000, 80) for r in (0.27, 0.29, 0.31, 0.33)),  # its wall toward the ion
    *((r, 1.255, 80_000, 80_000, 80) for r in (0.225, 0.24, 0.255, 0.27)),  # both ligands close
    *((r, 1.235, 80_000, 80_000, 80) for r in (0.24, 0.255, 0.27)),
    *((r, 1.215, 80_000, 80_000, 80) for r in (0.25, 0.265)),
    (0.215, 1.28, 50_000, 30_000, 80),
]
_OTHER_ATOMS = "element Cl P or (element O and not water) or name N7"
_BARRIER_HALF_WIDTH = 0.2
_CAMPAIGN_COUNT, _STEPS_PER_CAMPAIGN = 6, 160


def build_features(system: MagnesiumRNA | None = None) -> Features:
    """Build descriptors of two hydration shells, and the ion's distances to the RNA and Cl⁻."""
    topology = (system or magnesium_rna()).topology
    return Features([HydrationShellCV("shell", topology, ION, LIGAND, others=_OTHER_ATOMS)])


def simulate(runner: StageRunner) -> StudyData:
    """Run the stages of the study that are not yet complete."""
    system = magnesium_rna()
    features = build_features(system)
    coordinates = Features([system.r, system.s6, system.lam, system.angle])
    samples, values = _run_windows(runner, system, coordinates)
    equilibrium = reweight(samples, where=values["free"], progress=runner.progress)
    r_top = free_energy(equilibrium, "r", bins=R_BINS).highest(0.22, 0.36)
    lambda_top = free_energy(equilibrium, values["lambda"], bins=LAMBDA_BINS).highest(0.3, 1.2)

    barrier_rows = np.flatnonzero(
        values["free"] & (np.abs(values["lambda"] - lambda_top) < _BARRIER_HALF_WIDTH)
    )
    saddle = runner.run_survey(system, "saddle", samples, runner.sample_rows(barrier_rows, 300))
    guiding_model, _ = runner.fit_model(saddle.featurize(features))
    files = [
        _run_campaign(runner, system, guiding_model, saddle, index)
        for index in range(_CAMPAIGN_COUNT)
    ]
    campaigns = [read_paths(file) for file in files]
    tps_shots = Shots.merge([read_shots(file) for file in files])

    starting_frames = _sample_barrier_frames(runner, campaigns, system.lam, lambda_top)
    survey = runner.create_collector(system, "survey").run(starting_frames, 4)
    data = (survey + tps_shots).featurize(features)
    model, _ = runner.fit_model(data)
    shell = features.cvs[0]
    difference = shell.column(shell.terms.index(["difference"]), "difference")
    path_table = describe_paths(
        campaigns,
        coordinate=model,
        frame_time=system.engine.snapshot_timestep,
        averages=[system.angle, system.r, difference, system.s6],
        progress=runner.progress,
    )
    path_table["r_exchanging"] = path_table["r"] - path_table.pop("difference")

    indirect_ids = path_table["id"][path_table["angle"] >= MECHANISMS["indirect"][0]]
    is_indirect = np.isin(get_source_paths(survey + tps_shots), indirect_ids)
    held_out_q = np.full(len(data), np.inf)
    held_out_q[is_indirect] = runner.fit_model(data[is_indirect])[1]
    r, lam = (compute_cv_values(cv, survey.frames) for cv in (system.r, system.lam))
    direct_penalty = np.where(is_indirect[: len(survey)], 0, np.inf)
    stages = {
        "survey": survey,
        "paths": tps_shots,
        "saddle": saddle,
        "r test": runner.run_histogram_test(
            system, "r-test", survey, r - r_top + direct_penalty, 30
        ),
        "lambda test": runner.run_histogram_test(
            system, "lambda-test", survey, lam - lambda_top + direct_penalty, 50
        ),
        "q test": runner.run_histogram_test(
            system, "q-test", survey, held_out_q[: len(survey)], 50
        ),
    }
    crossings = measure_crossings(
        samples, system.lam, lambda_top, 0.12, system.engine, saddle, progress=runner.progress
    )
    shots, table = tabulate_stages(stages, features, coordinates)
    return StudyData(shots, table, samples, values, {"lambda": crossings}, path_table)


def _run_windows(
    runner: StageRunner, system: MagnesiumRNA, coordinates: Features
) -> tuple[UmbrellaSamples, pd.DataFrame]:
    """Run the windows, and evaluate ``coordinates`` on their samples.

    A sample is ``free`` if its exchanging water is the sixth nearest. No restraint acts on those,
    and each configuration of the real system is among them with exactly one labeling of its waters.
    """
    exchange = ExchangeAtoms.from_frame(as_frames(system.snapshot).to_mdtraj())
    samples = runner.run_windows(system, exchange.coordinates, _WINDOWS, 25, exchange.restraints)
    frames = samples.require_frames()
    values = pd.DataFrame(coordinates.compute(frames), columns=coordinates.names)
    pairs = [(exchange.ion, oxygen) for oxygen in exchange.oxygens]
    distances = DistancesCV("waters", system.topology, pairs).compute(frames)
    inner, exchanging, outer = np.hsplit(distances, [5, 6])
    values["free"] = (inner < exchanging).all(axis=1) & (outer > exchanging).all(axis=1)
    return samples, values


@dataclass(frozen=True)
class _GuidedSystem(System):
    """A system whose two-way shots start where a fixed model puts the transition state."""

    model: CommittorModel

    def build_two_way_scheme(self) -> paths.MoveScheme:
        selector = CommittorSelector(None, self.model, width=0.5)
        return GuidedShootingMoveScheme(self.network, selector, self.engine)


def _run_campaign(
    runner: StageRunner,
    system: MagnesiumRNA,
    guiding_model: CommittorModel,
    saddle: Shots,
    index: int,
) -> Path:
    """Run a TPS campaign from a transition state: a direct one for odd ``index``, if any."""
    file = runner.directory / f"paths-{index}.nc"
    if not file.exists():
        reactive = np.flatnonzero(saddle.counts.all(axis=1))
        angles = compute_cv_values(system.angle, saddle.frames[reactive])
        matching_rows = reactive[(angles < MECHANISMS["direct"][1]) == index % 2]
        rng = np.random.default_rng([runner.seed, index])
        row = rng.choice(matching_rows if len(matching_rows) else reactive)
        (start,) = saddle.frames[row].to_snapshots(system.engine)
        guided = _GuidedSystem(
            system.engine, system.states, start, system.temperature, guiding_model
        )
        n_steps = runner.scale_count(_STEPS_PER_CAMPAIGN)
        seed = _CAMPAIGN_COUNT * 2 * runner.seed + 2 * index
        with replace_atomically(file) as temporary_path:
            guided.run_tps(temporary_path, n_steps, seed=seed, progress=runner.progress)
    return file


def _sample_barrier_frames(
    runner: StageRunner,
    campaigns: list[TransitionPaths],
    lam: paths.CollectiveVariable,
    lambda_top: float,
) -> PathFrames:
    """Sample frames of the path ensemble whose λ lies near the top of its barrier."""
    samples = [campaign.sample(runner.scale_count(400), runner.seed) for campaign in campaigns]
    frames = Frames.concatenate(part.frames for part in samples)
    is_on_barrier = np.abs(compute_cv_values(lam, frames) - lambda_top) < _BARRIER_HALF_WIDTH
    rows = runner.sample_rows(np.flatnonzero(is_on_barrier), 500)
    return PathFrames(frames[rows], np.concatenate([part.source_path for part in samples])[rows])
