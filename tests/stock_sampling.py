"""Run stock TPS and TIS into the format given by a suffix, reload both, and print the results."""

import json
import sys
from functools import partial

import numpy as np
import openpathsampling as paths
import pandas as pd
from openpathsampling.analysis import tis
from openpathsampling.engines import toy
from openpathsampling.numerics.resampling_statistics import std_df

suffix = sys.argv[1]
if suffix == ".db":
    from openpathsampling.experimental.storage import Storage, monkey_patch_all
    from openpathsampling.experimental.storage.collective_variables import CoordinateFunctionCV

    paths, make_cv = monkey_patch_all(paths), CoordinateFunctionCV
else:
    Storage, make_cv = paths.Storage, partial(paths.CoordinateFunctionCV, "x")

np.random.seed(0)
paths.default_rng().bit_generator.state = np.random.default_rng(0).bit_generator.state
potential = toy.HarmonicOscillator([0.5, 1.0], [1.0, 1.0], [-0.6, 0.0])
integrator = toy.LangevinBAOABIntegrator(dt=0.1, temperature=1.0, gamma=1.0)
engine = toy.Engine(
    {"integ": integrator, "n_frames_max": 500, "n_steps_per_frame": 2},
    toy.Topology(n_spatial=2, masses=[1.0, 1.0], pes=potential),
)
# Like MDTraj's functions, this CV returns an array of one element.
position = make_cv(lambda snapshot: snapshot.xyz[0, :1]).named("x")
state_a = paths.CVDefinedVolume(position, -np.inf, -0.5).named("A")
state_b = paths.CVDefinedVolume(position, 0.5, np.inf).named("B")
initial_path = paths.Trajectory(
    [
        toy.Snapshot(coordinates=np.array([[x, 0.0]]), velocities=np.ones((1, 2)), engine=engine)
        for x in (-0.55, -0.3, -0.1, 0.1, 0.3, 0.55)
    ]
)


def sample_and_reload(name, network, step_count):
    scheme = paths.OneWayShootingMoveScheme(network, engine=engine)
    storage = Storage(name + suffix, "w")
    sampler = paths.PathSampling(
        storage, scheme, scheme.initial_conditions_from_trajectories(initial_path)
    )
    sampler.allow_refresh = False
    sampler.run(step_count)
    storage.close()
    return Storage(name + suffix, "r")


tps_storage = sample_and_reload("tps", paths.TPSNetwork(state_a, state_b), 10)
tps_paths = [step.active[0].trajectory for step in tps_storage.steps]

interfaces = paths.VolumeInterfaceSet(position, -np.inf, [-0.5, -0.2])
tis_storage = sample_and_reload("tis", paths.MISTISNetwork([(state_a, interfaces, state_b)]), 60)
network = tis_storage.networks[0]
transition = network.sampling_transitions[0]
state_a, state_b = transition.stateA, tis_storage.volumes["B"]
analysis = tis.StandardTISAnalysis(
    network=network,
    steps=list(tis_storage.steps),
    flux_method=tis.DictFlux({(state_a, transition.interfaces[0]): 2.0}),
    max_lambda_calcs={transition: {"bin_width": 0.1, "bin_range": (-0.5, 1.0)}},
)
conditional_probabilities = analysis.conditional_transition_probability
result = {
    "tps_step_count": len(tps_paths),
    "tps_paths_join_states": all(p[0].xyz[0, 0] < -0.5 < 0.5 < p[-1].xyz[0, 0] for p in tps_paths),
    "rate": analysis.rate_matrix()[state_a, state_b],
    "crossing_probability": analysis.total_crossing_probability[transition](-0.2),
    "conditional_probability": conditional_probabilities["B"].iloc[-1],
    "standard_deviation": std_df([pd.DataFrame([[1.0]]), pd.DataFrame([[3.0]])]).iloc[0, 0],
}
print()
print(json.dumps(result))
