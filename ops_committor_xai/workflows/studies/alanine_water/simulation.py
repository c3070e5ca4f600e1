"""Umbrella windows along φ, a shot pair from each sample on the barrier, and histogram tests."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ops_committor_xai.analysis.crossings import measure_crossings
from ops_committor_xai.analysis.profiles import free_energy
from ops_committor_xai.cvs.dihedrals import DihedralsCV
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.potentials import SolventPotentialsCV
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate
from ops_committor_xai.systems.alanine import DIHEDRALS, Alanine
from ops_committor_xai.systems.alanine_water import alanine_in_water
from ops_committor_xai.workflows.studies.data import StudyData, tabulate_stages
from ops_committor_xai.workflows.studies.stages import StageRunner

PHI_BINS = np.radians(np.arange(-92.5, 70, 5))
BARRIER = np.radians([-25, 25])

# Center in radians, stiffness in kJ/mol/rad², and samples 0.2 ps apart.
_WINDOWS = [
    (np.radians(phi), 250, 1600 if abs(phi) < 20 else 120)
    for phi in (-75, -55, -38, -24, -12, 0, 12, 24, 38, 55)
]


def build_features(system: Alanine | None = None) -> Features:
    """Build 134 features: sine and cosine of 45 dihedrals, and two potentials at 22 atoms."""
    system = system or alanine_in_water()
    potentials = SolventPotentialsCV("potentials", system.topology, system.engine)
    return Features([DihedralsCV("dihedrals", system.topology), potentials])


def simulate(runner: StageRunner) -> StudyData:
    """Run the stages of the study that are not yet complete."""
    system = alanine_in_water()
    samples = runner.run_windows(
        system, [BiasCoordinate.dihedral("phi", DIHEDRALS["phi"])], _WINDOWS, 50
    )
    phi, frames = samples.evaluate_cv("phi"), samples.require_frames()
    rows = np.flatnonzero((phi > BARRIER[0]) & (phi < BARRIER[1]))
    survey = runner.run_survey(system, "survey", samples, rows)

    features = build_features(system)
    _, held_out_q = runner.fit_model(survey.featurize(features))
    barrier_position = free_energy(samples, bins=PHI_BINS, progress=runner.progress).highest(
        *BARRIER
    )
    stages = {
        "survey": survey,
        "phi test": runner.run_histogram_test(
            system, "phi-test", survey, phi[rows] - barrier_position, 80
        ),
        "q test": runner.run_histogram_test(system, "q-test", survey, held_out_q, 100),
    }

    coordinates = Features([system.phi, system.psi, system.theta])
    values = pd.DataFrame(coordinates.compute(frames), columns=coordinates.names)
    crossings = measure_crossings(
        samples,
        system.phi,
        barrier_position,
        np.radians(10),
        system.engine,
        survey,
        progress=runner.progress,
    )
    return StudyData(
        *tabulate_stages(stages, features, coordinates), samples, values, {"phi": crossings}
    )
