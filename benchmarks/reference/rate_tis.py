"""A stock multiple-state TIS campaign on a rate toy, and OPS's own analysis of it.

python -m benchmarks.reference.rate_tis FILE N_STEPS writes FILE, and that analysis to FILE.json.
SimStore patches OPS globally, so a ``.db`` campaign needs a process of its own.
"""

import io
import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import openpathsampling as paths
from openpathsampling.analysis import tis

from benchmarks.reference.campaigns import use_simstore
from benchmarks.reference.rate_toys import RateToy
from ops_committor_xai.utils.seeding import seed_ops

TOY = RateToy(barrier=4.0, friction=2.5, steps_per_frame=5)
LEVELS = (0.72, 0.55, 0.35)
SHORT_TOY = RateToy(barrier=1.0, friction=2.5, steps_per_frame=15, boundary=0.6)
SHORT_LEVELS = (0.5, 0.2)


def create_cv(name, function, suffix):
    if suffix == ".db":
        return use_simstore()[1].CoordinateFunctionCV(function).named(name)
    cv = paths.CoordinateFunctionCV(name, function)
    return cv.with_diskcache() if suffix else cv


def create_simulation(system, levels, suffix="", open_storage=None):
    """Set up OPS's default scheme: one-way shooting, swaps, reversals and the minus move."""
    x = create_cv("x", lambda snapshot: float(snapshot.xyz[0][0]), suffix)
    # OPS's TIS ensembles assume that the CV increases outward.
    minus_x = create_cv("minus_x", lambda snapshot: -float(snapshot.xyz[0][0]), suffix)
    engine, lambdas = system.engine, [-level for level in levels]
    state_a = paths.CVDefinedVolume(x, -np.inf, -system.boundary).named("A")
    state_b = paths.CVDefinedVolume(x, system.boundary, np.inf).named("B")
    from_a, from_b = (paths.VolumeInterfaceSet(cv, -np.inf, lambdas) for cv in (x, minus_x))
    network = paths.MSTISNetwork([(state_a, from_a), (state_b, from_b)])
    scheme = paths.DefaultScheme(network, engine)
    if system is SHORT_TOY:  # The default weight gives a short campaign too few minus moves.
        organizer = paths.strategies.OrganizeByMoveGroupStrategy()
        organizer.group_weights = {"shooting": 1, "repex": 0.5, "pathreversal": 0.3, "minus": 0.7}
        scheme.append(organizer)

    def build_trajectory(positions):
        velocities = np.gradient(positions) / system.frame_time
        return paths.Trajectory(
            paths.engines.toy.Snapshot(
                coordinates=np.array([[x, 0.0]]), velocities=np.array([[v, 0.0]]), engine=engine
            )
            for x, v in zip(positions, velocities.clip(-1, 1), strict=True)
        )

    samples, inside, outside = [], system.boundary + 0.1, levels[0] - 0.05
    for sign, state in ((-1, state_a), (1, state_b)):
        transition = network.from_state[state]
        for level, ensemble in zip(levels, transition.ensembles, strict=True):
            ascent = np.linspace(system.boundary - 0.01, level - 0.03, 4)
            path = build_trajectory(sign * np.array([inside, *ascent, *ascent[::-1], inside]))
            samples.append(paths.Sample(len(samples), path, ensemble))
        minus = next(e for e in network.minus_ensembles if e.state_vol is state)
        path = build_trajectory(sign * np.array([inside, outside, inside, outside, inside]))
        samples.append(paths.Sample(-2 + (sign > 0), path, minus))
    storage = open_storage and open_storage(path[0])
    simulation = paths.PathSampling(storage, scheme, paths.SampleSet(samples))
    simulation.allow_refresh, simulation.output_stream = False, io.StringIO()
    simulation.save_frequency = 500
    simulation.sample_set.sanity_check()
    return simulation


def analyze_with_ops(scheme, steps):
    """Return both rates by StandardTISAnalysis, with the flux from the minus move."""
    network = scheme.network
    histograms = {
        transition: {"bin_width": 0.01, "bin_range": (-1.0, 1.0)}
        for transition in network.sampling_transitions
    }
    analysis = tis.StandardTISAnalysis(network, scheme=scheme, max_lambda_calcs=histograms)
    analysis.progress = "silent"
    analysis.calculate(steps)
    rates = analysis.rate_matrix()
    return {f"{a.name}{b.name}": float(rates[a, b]) for a, b in network.transitions}


def open_storage(file, mode, template=None):
    if file.suffix == ".db":
        return use_simstore()[0](str(file), mode)
    return paths.Storage(str(file), mode, template=template)


def run_campaign(file, n_steps, system=TOY, levels=LEVELS):
    """Write a campaign, and return its move scheme and its steps."""
    simulation = create_simulation(system, levels, file.suffix, partial(open_storage, file, "w"))
    steps = []
    simulation.attach_hook(lambda results, **_: steps.append(results), hook_for="after_step")
    with seed_ops(0):
        simulation.run(n_steps)
    simulation.storage.sync_all()
    return simulation, steps


def analyze_file(file):
    start_time = time.process_time()
    storage = open_storage(file, "r")
    rates = analyze_with_ops(storage.schemes[0], list(storage.steps))
    storage.close()
    return rates | {"seconds": time.process_time() - start_time}


def analyze_short_campaign(file, n_steps):
    """Run a campaign on a low barrier. Return OPS's rates and fluxes, and pooled plain counts."""
    simulation, steps = run_campaign(file, n_steps, SHORT_TOY, SHORT_LEVELS)
    scheme = simulation.move_scheme
    results = analyze_with_ops(scheme, steps)
    for (state, _), flux in tis.MinusMoveFlux(scheme).calculate(steps).items():
        results[f"flux {state.name}"] = flux
    for transition in scheme.network.sampling_transitions:
        probability, peaks = 1.0, []
        targets = [*(-level for level in SHORT_LEVELS[1:]), SHORT_TOY.boundary]
        for ensemble, level, target in zip(
            transition.ensembles, SHORT_LEVELS, targets, strict=True
        ):
            peaks += [max(transition.orderparameter(s.active[ensemble].trajectory)) for s in steps]
            probability *= np.sum(np.array(peaks) >= target) / np.sum(np.array(peaks) >= -level)
        results[f"probability {transition.stateA.name}"] = probability
    simulation.storage.close()
    return results


if __name__ == "__main__":
    campaign = Path(sys.argv[1])
    Path(f"{campaign}.json").write_text(
        json.dumps(analyze_short_campaign(campaign, int(sys.argv[2])))
    )
