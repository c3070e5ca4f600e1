"""Guided shooting against stock uniform two-way shooting and aimmd (``pip install aimmd``).

python -m benchmarks.guided [SYSTEM ...] [--cache DIR]
"""

import argparse
import logging
import tempfile
from pathlib import Path

import mdtraj as md
import numpy as np
import openpathsampling as paths
import pandas as pd
import torch

import ops_committor_xai as ocx
from benchmarks.reference import channels
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.systems import toys
from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.utils.seeding import seed_ops

SYSTEMS = {  # factory, number of seeds, and steps per run
    "flat": (lambda seed: toys.two_wells(), 3, 1000),
    "curved": (lambda seed: toys.curved_wells(), 3, 1000),
    "alanine": (lambda seed: alanine_dipeptide(seed=seed), 3, 1000),
    "channels": (lambda seed: channels.build_channel_system(friction=2.0), 3, 4000),
}
BURN_IN_STEPS = 250  # excluded from every rate


def build_uniform_scheme(system, features, seed):
    return system.build_two_way_scheme(), [], None


def build_guided_scheme(system, features, seed, walker=False):
    selector = ocx.CommittorSelector(features, seed=seed)
    scheme = ocx.GuidedShootingMoveScheme(
        system.network, selector, system.engine, walker=walker, seed=seed
    )
    hook = ocx.CommittorTrainingHook(selector, seed=seed, progress=False)
    return scheme, [hook], lambda x: selector.model.committor(x)


def build_walker_scheme(system, features, seed):
    return build_guided_scheme(system, features, seed, walker=True)


def build_aimmd_scheme(system, features, seed):
    """Use aimmd's default selector and training, in the all-to-all network that it requires."""
    import aimmd as peer

    torch.manual_seed(seed)
    states, width = list(system.states), len(features.names)
    layers = peer.pytorch.networks.FFNet(n_in=width, n_hidden=[max(width, 24)] * 4)
    network = peer.pytorch.networks.ModuleStack(n_out=1, modules=[layers])
    inputs = paths.FunctionCV(
        "inputs", features.compute, cv_requires_lists=True, cv_wrap_numpy_array=True
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    model = peer.pytorch.EEScalePytorchRCModel(
        network, optimizer, states, descriptor_transform=inputs
    )
    selector = peer.ops.RCModelSelector(model, states)
    scheme = paths.MoveScheme(paths.TPSNetwork.from_states_all_to_all(states))
    shooting = paths.strategies.TwoWayShootingStrategy(
        system.randomizer, selector, engine=system.engine
    )
    scheme.append([shooting, paths.strategies.OrganizeByMoveGroupStrategy()])
    hook = peer.ops.TrainingHook(model, peer.TrainSet(n_states=2))
    return scheme, [hook], lambda x: np.ravel(model(x, use_transform=False))


METHODS = {
    "uniform": build_uniform_scheme,
    "aimmd": build_aimmd_scheme,
    "guided": build_guided_scheme,
    "walker": build_walker_scheme,
}


def build_features(system):
    if hasattr(system, "phi"):
        return ocx.Features([ocx.DihedralsCV("dihedrals", system.topology)])
    return channels.build_coordinates_cv(system)


def load_test_points(name, directory):
    """Return features of frames on transition paths, their committors, and the shot noise."""
    system = SYSTEMS[name][0](0)
    if isinstance(system, toys.Toy):
        x = system.sample_transition_points(4000, seed=0)
        return {"x": x, "p": system.compute_exact_committor(x), "noise": 0.0}
    if name != "alanine":
        return None
    if not (file := directory / "alanine-test.npz").exists():
        xyz = np.load(directory / "alanine-uniform-0.npz")["frames"]
        frames = md.Trajectory(np.unique(xyz, axis=0), system.topology.mdtraj)
        collector = ocx.CommittorCollector(system.engine, system.states, seed=0, progress=False)
        data = collector.run(frames, n_shots=40).featurize(build_features(system))
        n = data.counts.sum(axis=1)
        p = data.counts[:, 1] / n
        np.savez(file, x=data.x, p=p, noise=np.mean(p * (1 - p) / (n - 1)))
    return np.load(file)


def run_campaign(name, method, seed, test):
    """Return per-step observables, and the model's error after 500 and 1,000 steps."""
    build_system, _, n_steps = SYSTEMS[name]
    system = build_system(seed)
    scheme, hooks, predict = METHODS[method](system, build_features(system), seed)
    sampler = channels.build_sampler(scheme, system.initial_path(seed))
    sampler.save_frequency = 100
    for hook in hooks:
        sampler.attach_hook(hook)
    frames, generate_next_frame = np.zeros(n_steps), system.engine.generate_next_frame

    def generate_and_count():
        frames[sampler.step - 1] += 1
        return generate_next_frame()

    system.engine.generate_next_frame, errors = generate_and_count, []
    with seed_ops(seed):
        for steps in (500, 500, n_steps - 1000):
            sampler.run(steps)
            if predict and test and len(errors) < 2:
                squared = np.mean((predict(test["x"]) - test["p"]) ** 2) - test["noise"]
                errors.append(np.sqrt(squared))
    active = [step.active[0].trajectory for step in sampler.steps]
    shots = [
        next(c.details for c in step.change if hasattr(c.details, "shooting_snapshot"))
        for step in sampler.steps
    ]
    result = {
        "md": frames,
        "errors": errors or [np.nan] * 2,
        "reactive": [getattr(shot, "metropolis_acceptance", 0) > 0 for shot in shots],
        "accepted": ~pd.Series([path.__uuid__ % 2**62 for path in active]).duplicated(),
        "values": [compute_observables(name, path) for path in active],
    }
    if method == "uniform":
        result["frames"] = as_frames(
            [shot.shooting_snapshot for shot in shots[BURN_IN_STEPS::2]]
        ).xyz
    if method in ("guided", "walker"):
        table = ocx.weighted_paths(sampler.steps)
        values = np.array([compute_observables(name, path) for path in table["trajectory"]])
        sums = pd.DataFrame(values).mul(table["weight"], axis=0).groupby(table["step"]).sum()
        result["weights"] = table.groupby("step")["weight"].sum().to_numpy()
        result["weighted"] = sums.to_numpy() / result["weights"][:, None]
    return result


def compute_observables(name, path):
    if name != "channels":
        return len(path), np.nan
    return len(path), channels.compute_observables(np.array([frame.xyz[0] for frame in path]))[-1]


def compute_effective_sample_size(values, weights, variance):
    """Compute the effective number of independent paths in values of shape (runs, steps)."""
    terms = weights * (values - np.average(values, weights=weights)) / weights.mean()
    n = terms.shape[1]
    covariance = np.fft.irfft(np.abs(np.fft.rfft(terms, 2 * n)) ** 2)[:, : n // 2 * 2].mean(0) / n
    # Geyer's estimate: sum adjacent covariances up to the first negative pair.
    pairs = np.minimum.accumulate(covariance.reshape(-1, 2).sum(axis=1)).clip(min=0)
    return terms.size * variance / (2 * pairs.sum() - covariance[0])


def summarize_runs(runs, variances):
    def stack_after_burn_in(key):
        return np.array([run[key][BURN_IN_STEPS:] for run in runs], dtype=float)

    kiloframes = stack_after_burn_in("md").sum() / 1000
    row = dict(
        zip(["error 500", "error 1000"], np.mean([r["errors"] for r in runs], 0), strict=True)
    )
    row |= {
        "paths/shot": stack_after_burn_in("reactive").mean(),
        "accepted": stack_after_burn_in("accepted").sum() / kiloframes,
    }
    series = {"ESS": (stack_after_burn_in("values"), np.ones_like(stack_after_burn_in("md")))}
    if "weights" in runs[0]:
        series["weighted ESS"] = stack_after_burn_in("weighted"), stack_after_burn_in("weights")
    for label, (values, weights) in series.items():
        for k, kind in enumerate(["length", "channel"]):
            row[f"{label} {kind}"] = (
                compute_effective_sample_size(values[..., k], weights, variances[k]) / kiloframes
            )
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=list(SYSTEMS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--cache", type=Path, help="directory that stores finished runs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.cache or Path(temporary_directory)
        for name in arguments.systems:
            runs = {}
            for method in arguments.methods:
                for seed in range(SYSTEMS[name][1]):
                    if not (file := directory / f"{name}-{method}-{seed}.npz").exists():
                        test = None if method == "uniform" else load_test_points(name, directory)
                        np.savez(file, **run_campaign(name, method, seed, test))
                    runs.setdefault(method, []).append(np.load(file))
            # Every method samples the same ensemble, so they share one estimate of its variance.
            pooled = [
                run["values"][BURN_IN_STEPS:]
                for method_runs in runs.values()
                for run in method_runs
            ]
            variances = np.concatenate(pooled).var(axis=0)
            table = pd.DataFrame(
                {
                    method: summarize_runs(method_runs, variances)
                    for method, method_runs in runs.items()
                }
            )
            print(f"\n{name}; accepted paths and ESS are per 1,000 MD frames")
            print(table.dropna(how="all").round(3).to_string(na_rep=""), flush=True)


if __name__ == "__main__":
    main()
