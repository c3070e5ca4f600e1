"""From an unbiased trajectory of alanine dipeptide to states, candidates and measured committors.

    python examples/alanine_transition_states.py [--quick] [--out DIR]

No state is defined beforehand. At 700 K, unbiased dynamics crosses the barrier in φ often enough.
"""

import argparse
from pathlib import Path

import mdtraj as md
import numpy as np

import ops_committor_xai as ocx
from ops_committor_xai.systems.alanine import alanine_dipeptide

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="a short, hotter smoke test")
parser.add_argument("--out", type=Path, default=Path("alanine_states"))
arguments = parser.parse_args()
n_frames, n_candidates, n_shots = (10_000, 4, 20) if arguments.quick else (150_000, 30, 60)
temperature = 950 if arguments.quick else 700

# Unbiased dynamics, with a frame every 40 fs.
alanine = alanine_dipeptide(temperature=temperature, seed=1)
simulation = alanine.engine.simulation
simulation.context.setVelocitiesToTemperature(temperature, 1)
xyz = np.empty((n_frames, 22, 3), dtype=np.float32)
for frame_index in range(n_frames):
    simulation.integrator.step(20)
    state = simulation.context.getState(getPositions=True)
    xyz[frame_index] = state.getPositions(asNumpy=True)
trajectory = md.Trajectory(xyz, alanine.topology.mdtraj)

# Two states, from the sines and cosines of all dihedrals.
data = ocx.read_trajectories(trajectory)
model = ocx.TSDARTrainer(n_states=2, lag=5).fit(data)
print(model)
print("Report:", ocx.write_states_report(arguments.out, model, data))
axes = ocx.plot_score(model, data, alanine.phi, alanine.psi)
axes.figure.savefig(arguments.out / "score.png", dpi=150)

# The frames that lie farthest from both states, and the features that raise their score.
candidates = data.frames(model.transition_states(data, n_candidates, threshold=0).index)
print(ocx.Explainer(model, candidates).ranking()[["importance", "error"]].head(3))

# Shots from the candidates, until they reach the core of a state, show which are transition states.
shots = ocx.CommittorCollector(alanine.engine, model.volumes(), seed=0).run(candidates, n_shots)
check = ocx.check_candidates(shots)
print(check.table.round(2), check, sep="\n")

# The same cores are ready for path sampling.
network = model.tps_network()
print("A TPS network between", " and ".join(state.name for state in network.initial_states))
