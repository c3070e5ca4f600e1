"""The cost of a model's gradient and of biasing along it, on one core.

Run with ``OPENMM_CPU_THREADS=1 python -m benchmarks.biasing [gradient] [nacl] [alanine]``.
Further arguments are files of trained NaCl models, whose biased step is timed too.
"""

import copy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import openmm
import torch

import ops_committor_xai as ocx
from benchmarks.reference.random_models import build_random_model
from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai.frames.frames import Frames, as_frames


def report_overhead(label, seconds, base_seconds):
    times = f"{1e3 * seconds:7.3f} ms over {1e3 * base_seconds:7.3f} ms"
    print(f"{label:<56} {times}   {seconds / base_seconds:8.2f} times")


def create_context(engine, snapshot, force, platform):
    system = copy.deepcopy(engine.system)
    if force is not None:
        system.addForce(force)
    integrator = copy.deepcopy(engine.integrator)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName(platform))
    context.setPeriodicBoxVectors(*snapshot.box_vectors)
    context.setPositions(snapshot.coordinates)
    context.setVelocitiesToTemperature(300, 1)
    integrator.step(2)
    return context


def measure_step_seconds(contexts, step_count, repeats=5):
    """Return the minimum CPU time per step of each context, from interleaved runs."""
    seconds = [
        [measure_cpu_seconds(lambda c=c: c.getIntegrator().step(step_count), 1) for c in contexts]
        for _ in range(repeats)
    ]
    return np.min(seconds, axis=0) / step_count


def benchmark_gradient():
    """q with its gradient over q alone, with a nonzero weight on all 1,296 symmetry functions."""
    frame = as_frames(ocx.nacl_in_water(platform="Reference").snapshot)
    xyz = frame.xyz + np.random.default_rng(0).normal(0, 0.01, (200, frame.n_atoms, 3))
    frames = Frames(xyz, frame.box.repeat(len(xyz), axis=0), frame.topology)
    model = build_random_model(ocx.ACSFCV.ion_pair("acsf", frame.topology, 0, 1), frame, (32,))
    model.scaler.gain[model.scaler.gain == 0] = 1e-9
    model.compute_gradient(frames[:1])
    seconds = [
        [measure_cpu_seconds(lambda f=f: f(frames), 1) for f in (model.compute_gradient, model.q)]
        for _ in range(5)
    ]
    report_overhead("1,296 symmetry functions: gradient over q", *np.min(seconds, 0) / len(xyz))


def benchmark_nacl():
    """A biased step over a plain one, for models that use every column and for trained ones."""
    salt = ocx.nacl_in_water(platform="CPU")
    frame = as_frames(salt.snapshot)
    acsf = ocx.ACSFCV.ion_pair("acsf", frame.topology, 0, 1)
    models = {
        "all default features": build_random_model(ocx.choose_features(frame), frame, (32,)),
        "1,296 symmetry functions": build_random_model(acsf, frame, (32,)),
    } | {path: ocx.load_model(path) for path in sys.argv[1:] if Path(path).is_file()}
    forces = [model.to_openmm(salt.engine.system, "q^2/100") for model in models.values()]
    contexts = [create_context(salt.engine, salt.snapshot, f, "CPU") for f in (None, *forces)]
    plain_seconds, *biased_seconds = measure_step_seconds(contexts, 40)
    for label, seconds in zip(models, biased_seconds, strict=True):
        report_overhead(f"NaCl, {label}: biased step", seconds, plain_seconds)


class StandardizedNetwork(torch.nn.Module):
    """A model's normalization and network in one module, as mlcolvar exports them."""

    def __init__(self, model):
        super().__init__()
        scaler, self.network = model.scaler, model.network
        self.center = torch.tensor(scaler.center, dtype=torch.float32)
        self.scale = torch.tensor(scaler.gain / scaler.width, dtype=torch.float32)

    def forward(self, x):
        return self.network((x - self.center) * self.scale)


def compute_sines_and_cosines(xyz, quadruples):
    first, axis, last = (xyz[quadruples[:, 1:]] - xyz[quadruples[:, :-1]]).unbind(1)
    normal = torch.linalg.cross(axis, last)
    sines = (first * normal).sum(1) * axis.norm(dim=1)
    angles = torch.atan2(sines, (torch.linalg.cross(first, axis) * normal).sum(1))
    return torch.stack([angles.sin(), angles.cos()], 1).reshape(1, -1)


def measure_autograd_seconds(function, inputs):
    inputs.requires_grad_()

    def run_steps():
        for _ in range(300):
            torch.autograd.grad(function(inputs), inputs)

    return measure_cpu_seconds(run_steps, 5) / 300


def benchmark_alanine():
    """Value and gradient per step of the default model, against torch's autograd."""
    alanine = ocx.alanine_dipeptide(seed=0)
    frame = as_frames(alanine.snapshot)
    (dihedrals,) = ocx.choose_features(frame)
    with tempfile.TemporaryDirectory() as directory:
        alanine.run_tps(Path(directory, "tps.nc"), 100, seed=0, progress=False)
        starts = ocx.read_paths(Path(directory, "tps.nc")).sample(300, seed=0)
        shots = ocx.CommittorCollector(alanine.engine, alanine.states, seed=0, progress=False).run(
            starts, 10
        )
    model = ocx.CommittorTrainer(dihedrals, progress=False).fit(shots)
    print("Linear layers:", [tuple(p.shape) for p in model.network.parameters() if p.ndim == 2])

    torch.set_num_threads(1)
    network = StandardizedNetwork(model).requires_grad_(False)
    quadruples = torch.tensor([column.atoms for column in dihedrals.columns[::2]])
    xyz = torch.tensor(frame.xyz[0], dtype=torch.float32)
    peers = {
        "network": measure_autograd_seconds(network, compute_sines_and_cosines(xyz, quadruples)),
        "network and dihedrals": measure_autograd_seconds(
            lambda x: network(compute_sines_and_cosines(x, quadruples)), xyz
        ),
    }

    # The energy is q/1000, so that the bias leaves the molecule intact.
    start = time.process_time()
    forces = [model.to_openmm(alanine.engine.system, "q/1000", native=n) for n in (True, False)]
    contexts = [
        create_context(alanine.engine, alanine.snapshot, f, "Reference") for f in (None, *forces)
    ]
    print(f"Building the forces and contexts took {time.process_time() - start:.1f} s.")
    plain_seconds, *biased_seconds = measure_step_seconds(contexts, 500)
    for label, seconds in zip(("default force", "PythonForce"), biased_seconds, strict=True):
        for peer, peer_seconds in peers.items():
            report_ratio(
                f"{label} against autograd of {peer}", seconds - plain_seconds, peer_seconds
            )


if __name__ == "__main__":
    benchmarks = {
        "gradient": benchmark_gradient,
        "nacl": benchmark_nacl,
        "alanine": benchmark_alanine,
    }
    for name in [name for name in sys.argv[1:] if name in benchmarks] or benchmarks:
        benchmarks[name]()
