"""The motions that structural models miss, and a test of that by adding them as features.

python -m benchmarks.relaxation_motions DIRECTORY [--nacl NACL_DIRECTORY] [--frames 30]

The directories are those of `benchmarks.relaxation`. Each test has a control, with motions that the
summary ranks low. To keep shot noise out of the fits, they use the relaxation model's soft labels.
"""

import argparse
from pathlib import Path

import numpy as np
import openmm
from scipy.special import expit

import ops_committor_xai as ocx
from benchmarks.relaxation import fit_and_test, fit_model
from benchmarks.relaxation_problems import load_alanine, load_nacl
from ops_committor_xai.data.engines.contexts import read_context_vectors, set_configuration

ALANINE_ANGLES = {
    "the angles N-CA-C, N-CA-CB and C-N-CA": [(6, 8, 14), (6, 8, 10), (4, 6, 8)],
    "control: the three angles at the second carbonyl C": [(8, 14, 15), (8, 14, 16), (15, 14, 16)],
}
SHOTS_PER_LABEL = 20
DISPLACEMENT_TIME = 0.02  # ps


def compute_alanine_additions(problem, frames, features):
    topology = problem.system.topology
    return {
        label: ocx.AnglesCV("angles", topology, triples).compute(frames)
        for label, triples in ALANINE_ANGLES.items()
    }


def compute_nacl_additions(problem, frames, features):
    """Compute how each feature changes as the forces translate the molecules, or rotate them."""
    system = problem.system.engine.system
    context = openmm.Context(system, openmm.VerletIntegrator(0.001))
    masses = np.array([[system.getParticleMass(atom)._value] for atom in range(frames.n_atoms)])
    molecules = np.array([atom.residue.index for atom in frames.topology.atoms])
    starts = np.unique(molecules, return_index=True)[1]
    accelerations = np.empty(frames.shape)
    for row, (xyz, box) in enumerate(zip(frames.xyz, frames.box, strict=True)):
        set_configuration(context, xyz, box)
        context.applyConstraints(1e-6)
        forces = read_context_vectors(context, openmm.State.Forces)
        context.setVelocities(forces / np.where(masses > 0, masses, np.inf))
        context.applyVelocityConstraints(1e-6)  # Keeps the motions of rigid molecules.
        accelerations[row] = read_context_vectors(context, openmm.State.Velocities)
    momenta = np.add.reduceat(masses * accelerations, starts, axis=1)
    translations = (momenta / np.add.reduceat(masses, starts))[:, molecules]
    motions = {
        "the translation of the molecules by their net forces": translations,
        "control: the rotation of the waters by their torques": accelerations - translations,
    }
    values = features.compute(frames)
    return {
        label: features.compute(frames.replace(xyz=frames.xyz + DISPLACEMENT_TIME**2 / 2 * motion))
        - values
        for label, motion in motions.items()
    }


def run_problem(problem, compute_additions, cache, frame_count):
    shots, test = problem.train.to_shots(), problem.test
    test_q, teacher, _ = fit_and_test(problem, shots, cache)
    teacher_p = expit(2 * test_q["relaxation"])
    if frame_count:
        frames = shots.frames[np.abs(teacher.q(shots.frames)).argsort()[:frame_count]]
        print(ocx.Explainer(teacher).summarize_atoms(frames, fit_model(shots)), flush=True)

    data, counts = shots.featurize(), SHOTS_PER_LABEL * teacher.probabilities(shots.frames)
    base = data.x, data.features.compute(test.frames)
    additions = [
        compute_additions(problem, part, data.features) for part in (shots.frames, test.frames)
    ]
    base_squares = None
    for label in ("nothing", *additions[0]):
        train_x, test_x = (
            np.hstack([x, added.get(label, x[:, :0])])
            for x, added in zip(base, additions, strict=True)
        )
        labeled_data = ocx.CommittorData(train_x, counts, blocks=data.blocks, pairs=False)
        p = fit_model(labeled_data, "linear").committor(test_x)
        squares = (p - test.reached_b.mean(axis=1)) ** 2
        base_squares = squares if base_squares is None else base_squares
        change = squares - base_squares
        print(
            "adding {}: {:.3f} ± {:.3f};".format(label, *test.compute_error(p)),
            f"the square changes by {change.mean():.4f} ± {change.std() / len(change) ** 0.5:.4f}",
            f"(RMS distance to the relaxation model {np.sqrt(np.mean((p - teacher_p) ** 2)):.3f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--nacl", help="directory of train.xtc, test.xtc and outcomes.npz")
    parser.add_argument("--frames", type=int, default=30, help="frames of each summary, or 0")
    arguments = parser.parse_args()
    problems = {"alanine": (load_alanine(arguments.directory), compute_alanine_additions)}
    if arguments.nacl:
        problems["nacl"] = load_nacl(arguments.nacl), compute_nacl_additions
    for name, (problem, compute_additions) in problems.items():
        cache = arguments.directory / f"{name}.relaxations"
        run_problem(problem, compute_additions, cache, arguments.frames)


if __name__ == "__main__":
    main()
