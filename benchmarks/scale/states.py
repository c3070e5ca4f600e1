"""TS-DAR and the state classifier, from arrays and from the shell."""

from functools import partial

import numpy as np

import ops_committor_xai as ocx
from benchmarks.reference.solutions import build_peptide
from benchmarks.scale.cases import register_case
from ops_committor_xai.cli.main import main
from ops_committor_xai.systems.planted import plant_motion, villin
from ops_committor_xai.systems.wells import Wells

QUIET = {"progress": False}


def simulate_wells(n_frames):
    return Wells(depths=(8, 7, 7), n_noise=48).simulate(n_frames, seed=11)


@register_case("TSDARTrainer.fit, array of 50 columns", 50_000, "frames")
def prepare_tsdar_fit(n_frames):
    return partial(ocx.TSDARTrainer(3, 5, **QUIET).fit, simulate_wells(n_frames))


@register_case("transition_states, implied_timescales, chapman_kolmogorov", 50_000, "frames")
def prepare_kinetics(n_frames):
    x = simulate_wells(n_frames)
    model = ocx.TSDARTrainer(3, 5, **QUIET).fit(x[:50_000])
    checks = ocx.TSDARModel.transition_states, ocx.implied_timescales, ocx.chapman_kolmogorov
    return lambda: [check(model, x) for check in checks]


def write_villin_files(n_frames):
    motion = plant_motion(villin(), [12, 13, 14], n_frames, shift=0.3, rare=0.2, seed=11)
    motion.trajectory.save("run.xtc")
    motion.trajectory[0].save("top.pdb")
    np.savetxt("labels.csv", motion.labels, "%s", header="label", comments="")
    return ["run.xtc", "--top", "top.pdb", "--out", "out"]


def prepare_command(*arguments):
    return partial(main, [*arguments, "--no-progress"], standalone_mode=False)


@register_case("committor-xai states, villin", 5000, "frames")
def prepare_states_command(n_frames):
    return prepare_command("states", *write_villin_files(n_frames), "--lag", "2")


@register_case("committor-xai classify, villin", 5000, "frames")
def prepare_classify_command(n_frames):
    return prepare_command("classify", *write_villin_files(n_frames), "--labels", "labels.csv")


def prepare_classifier_fit(model, n_frames):
    rng = np.random.default_rng(11)
    labels = rng.choice(3, n_frames // 20, p=[0.8, 0.1, 0.1]).repeat(20)
    x = rng.standard_normal((n_frames, 300), np.float32)
    x[:, :9] += labels[:, None]
    return partial(ocx.ClassifierTrainer(model=model, **QUIET).fit, x, labels)


for model in ("mlp", "cnn", "tree", "forest"):
    label = f"ClassifierTrainer.fit, {model}, array of 300 columns"
    register_case(label, 5000, "frames", 1000)(partial(prepare_classifier_fit, model))


@register_case("residue_table and residue_positions", 1000, "residues")
def prepare_residue_table(n_residues):
    frames = build_peptide([250] * (n_residues // 250) or [n_residues])
    return lambda: (ocx.residue_table(frames), ocx.residue_positions(frames))
