"""A user's TPS script, which is also the states file of the campaign that it wrote.

``python3.11 - python311.db < python311_campaign.py`` wrote ``python311.db.xz`` with stock OPS. It
stores the CV as Python 3.11 bytecode, with cached values.
"""

import sys

import numpy as np
import openpathsampling as paths
from openpathsampling.engines import toy


def create_states(cv):
    return [
        paths.CVDefinedVolume(cv, -np.inf, -0.6).named("left"),
        paths.CVDefinedVolume(cv, 0.6, np.inf).named("right"),
    ]


def get_x(snapshot):
    return float(snapshot.xyz[0][0])


def run_campaign(filename):
    from openpathsampling.experimental import storage as simstore

    np.random.seed(0)
    paths.default_rng().bit_generator.state = np.random.default_rng(0).bit_generator.state
    simstore.monkey_patch_all(paths)
    storage = simstore.Storage(filename, "w")
    cv = simstore.collective_variables.CoordinateFunctionCV(get_x).named("x")
    cv.mode = "production"
    potential = toy.DoubleWell([2, 0], [1, 0]) + toy.HarmonicOscillator([0, 2], [1, 1], [0, 0])
    integrator = toy.LangevinBAOABIntegrator(dt=0.1, temperature=1.0, gamma=2.0)
    options = {"integ": integrator, "n_steps_per_frame": 2, "n_frames_max": 2000}
    engine = toy.Engine(options, toy.Topology(2, [1.0, 1.0], potential))
    path = paths.Trajectory(
        [
            toy.Snapshot(coordinates=np.array([[x, 0]]), velocities=np.ones((1, 2)), engine=engine)
            for x in (-0.9, -0.3, 0.0, 0.3, 0.9)
        ]
    )
    scheme = paths.MoveScheme(paths.TPSNetwork(*create_states(cv)))
    randomizer = paths.RandomVelocities(beta=1.0)
    shooting = paths.strategies.TwoWayShootingStrategy(randomizer, engine=engine)
    scheme.append([shooting, paths.strategies.OrganizeByMoveGroupStrategy()])
    paths.PathSampling(storage, scheme, scheme.initial_conditions_from_trajectories(path)).run(60)
    storage.close()


left, right = create_states(paths.CoordinateFunctionCV("x", get_x))

if __name__ == "__main__":
    run_campaign(sys.argv[1])
