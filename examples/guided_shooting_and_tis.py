"""Extend a TPS campaign of alanine dipeptide with guided shooting, then run TIS on the learned q.

python examples/guided_shooting_and_tis.py [--out DIR] [--quick]
"""

import argparse
import io
from pathlib import Path

import numpy as np
import openpathsampling as paths

import ops_committor_xai as ocx
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.utils.seeding import seed_ops
from ops_committor_xai.utils.uncertainty import compute_series_mean

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("guided_shooting"))
parser.add_argument("--quick", action="store_true", help="a short smoke test, not converged")
arguments = parser.parse_args()
n_stock, n_guided, n_tis = (20, 15, 20) if arguments.quick else (100, 300, 1500)
arguments.out.mkdir(parents=True, exist_ok=True)

# 1. A campaign made with stock OPS. Yours would be on disk already.
system = alanine_dipeptide(seed=0)
campaign = arguments.out / "tps.nc"
system.run_tps(campaign, n_stock, seed=0)

# 2. Learn from its shots, and continue from its last path with shots near the barrier.
extension = ocx.extend_campaign(campaign, n_guided, seed=0)
print(extension)

# 3. The learned q is an OPS CV, so it can define interfaces. p_B = (1 + tanh q) / 2.
q = extension.model.to_cv("q")
levels = [-3.0, -2.25, -1.5, -0.75, 0.0]
state_a, state_b = system.states
network = paths.MISTISNetwork([(state_a, paths.VolumeInterfaceSet(q, -np.inf, levels), state_b)])
ensembles = network.sampling_transitions[0].ensembles
scheme = paths.MoveScheme(network)
scheme.append(
    [
        # At this low friction, a one-way shot would nearly retrace the old path.
        paths.strategies.TwoWayShootingStrategy(system.randomizer, engine=system.engine),
        paths.strategies.NearestNeighborRepExStrategy(),
        paths.strategies.PathReversalStrategy(),
        paths.strategies.OrganizeByMoveGroupStrategy(),
    ]
)

# A transition path crosses every interface, so it can start every ensemble.
first_path = system.initial_path(seed=0)
samples = [paths.Sample(i, first_path, ensemble) for i, ensemble in enumerate(ensembles)]
tis = paths.PathSampling(None, scheme, paths.SampleSet(samples))
tis.output_stream, tis.allow_refresh = io.StringIO(), False
crossings = []


def record_crossings(state, **_):
    """Record whether each ensemble's path reaches the next interface, or B after the last one."""
    *inner, last = (state[ensemble].trajectory for ensemble in ensembles)
    has_crossed = [max(q(path)) >= level for path, level in zip(inner, levels[1:], strict=True)]
    crossings.append([*has_crossed, state_b(last[-1])])


tis.attach_hook(record_crossings, hook_for="after_step")
with seed_ops(0):
    tis.run(n_tis)

# 4. Crossing probabilities, without the first fifth of the run. Consecutive steps are correlated.
probabilities, errors = compute_series_mean(np.array(crossings[n_tis // 5 :], dtype=float))
for index, next_level in enumerate([*levels[1:], "B"]):
    estimate = f"{probabilities[index]:.2f} ± {errors[index]:.2f}"
    print(f"P({next_level} | q = {levels[index]}) = {estimate}")
total_probability = probabilities.prod()
print(f"P(B | q = {levels[0]}) = {total_probability:.1e}. Times the flux there, that is the rate.")
