"""Umbrella windows along r, a shot pair from each sample between the states, histogram tests."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ops_committor_xai.analysis.crossings import measure_crossings
from ops_committor_xai.analysis.profiles import free_energy
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.ion_pair import BridgingWatersCV, WaterDensityCV
from ops_committor_xai.cvs.symmetry import ACSFCV
from ops_committor_xai.sampling.umbrella.coordinates import BiasCoordinate
from ops_committor_xai.systems.nacl import CONTACT, SEPARATED, IonPair, nacl_in_water
from ops_committor_xai.workflows.studies.data import StudyData, tabulate_stages
from ops_committor_xai.workflows.studies.stages import StageRunner

IONS = {"cation": "element Na", "anion": "element Cl"}
PUBLISHED_COLUMNS = {"G58": 57, "G1217": 1216}
"""The columns of the two symmetry functions that rank highest in the published study."""
R_BINS = np.arange(0.25, 0.621, 0.01)

# Center in nm, stiffness in kJ/mol/nm², and samples 0.2 ps apart.
_WINDOWS = [
    (r, 4000, 600 if CONTACT < r < SEPARATED else 250)
    for r in (0.28, 0.31, 0.335, 0.36, 0.385, 0.41, 0.445, 0.48, 0.52, 0.56, 0.60)
]


def build_features(system: IonPair | None = None) -> Features:
    """Build the 1,296 symmetry functions."""
    return Features([ACSFCV.ion_pair("acsf", (system or nacl_in_water()).topology, **IONS)])


def simulate(runner: StageRunner) -> StudyData:
    """Run the stages of the study that are not yet complete."""
    system = nacl_in_water()
    samples = runner.run_windows(system, [BiasCoordinate.distance("r", 0, 1)], _WINDOWS, 50)
    r, frames = samples.evaluate_cv("r"), samples.require_frames()
    rows = np.flatnonzero((r > CONTACT) & (r < SEPARATED))
    survey = runner.run_survey(system, "survey", samples, rows)

    features = build_features(system)
    model, held_out_q = runner.fit_model(survey.featurize(features))
    barrier_position = free_energy(samples, bins=R_BINS, progress=runner.progress).highest(
        CONTACT, SEPARATED
    )
    stages = {
        "survey": survey,
        "r test": runner.run_histogram_test(
            system, "r-test", survey, r[rows] - barrier_position, 80
        ),
        "q test": runner.run_histogram_test(system, "q-test", survey, held_out_q, 100),
    }

    coordinates = Features(
        [
            system.r,
            WaterDensityCV("rho", system.topology, **IONS),
            BridgingWatersCV("N_B", system.topology, **IONS),
        ]
    )
    values = pd.DataFrame(coordinates.compute(frames), columns=coordinates.names)
    values[list(PUBLISHED_COLUMNS)] = features.compute(frames)[:, list(PUBLISHED_COLUMNS.values())]
    values["q"] = model.q(frames)
    crossings = {
        name: measure_crossings(
            samples, cv, dividing_value, width, system.engine, survey, progress=runner.progress
        )
        for name, cv, dividing_value, width in (
            ("r", system.r, barrier_position, 0.02),
            ("q", model, 0.0, 0.5),
        )
    }
    return StudyData(*tabulate_stages(stages, features, coordinates), samples, values, crossings)
