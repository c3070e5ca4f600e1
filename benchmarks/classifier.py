"""The state classifier on planted motions, on adenylate kinase, and at the receptor study's size.

    python -m benchmarks.classifier choice --adk DIRECTORY
    python -m benchmarks.classifier planted --adk DIRECTORY
    python -m benchmarks.classifier kinase --adk DIRECTORY
    python -m benchmarks.classifier receptor --b2ar DIRECTORY
    python -m benchmarks.classifier size --b2ar DIRECTORY

The --adk directory contains adk.psf and adk_dims.dcd from MDAnalysis's tests. The --b2ar directory
contains gs-b2ar.noH.pdb, gs-b2ar.noH.stride.5.xtc and adrb2_human.xlsx from mdciao's.
"""

import argparse
import resource
import tempfile
import warnings
from pathlib import Path

import mdtraj as md
import numpy as np
import pandas as pd

import ops_committor_xai as ocx
from benchmarks.timing import measure_cpu_seconds
from ops_committor_xai.frames.residue_ranges import select_site
from ops_committor_xai.models.classifier.trainer import MODELS
from ops_committor_xai.systems.hinge import simulate_hinge
from ops_committor_xai.systems.planted import plant_motion
from ops_committor_xai.utils.exceptions import InsufficientDataError

MOVING_RESIDUES = [40, 41, 42, 43, 44]


def make_trainer(**options):
    return ocx.ClassifierTrainer(progress=False, **options)


def load_kinase(directory):
    return md.load(directory / "adk_dims.dcd", top=directory / "adk.psf")


def select_alpha_carbons(frames):
    return frames.atom_slice(frames.topology.select("protein and name CA"))


def compare_defaults(directory):
    """Score each architecture with class weights, and each balancing method with the MLP."""
    beads = select_alpha_carbons(load_kinase(directory)[0])
    problems = {}
    for shift in (0.2, 0.12):
        motion = plant_motion(beads, MOVING_RESIDUES, 6000, shift=shift, seed=7)
        problems[f"planted {shift} nm"] = motion.trajectory, motion.labels
    runs = [simulate_hinge(1200, seed, progress=False) for seed in range(5)]
    opening = ocx.DistancesCV("opening", runs[0].topology, [(9, 32)])
    edges = np.quantile(np.concatenate([opening.compute(run) for run in runs]), [0.05, 0.95])
    problems["hinge"] = runs, ocx.Thresholds(opening, edges)
    columns = {}
    for name, problem in problems.items():
        data = make_trainer().read(*problem)
        architecture_table = make_trainer().compare(*data, models=MODELS[1:], remedies=["weights"])
        columns[name] = pd.concat([make_trainer().compare(*data), architecture_table])["mcc"]
    table = pd.DataFrame(columns)
    print(table.assign(mean=table.mean(axis=1)).round(3))


def benchmark_planted_motion(directory):
    """Recover five residues of the all-atom kinase that move by 0.2 nm, other ones per seed."""
    structure = load_kinase(directory)[0]
    names = ocx.residue_table(structure.topology).index
    for seed in range(5):
        moving_residues = np.arange(5) + 10 + 45 * seed
        motion = plant_motion(structure, moving_residues, 4000, seed=seed)
        data, labels = make_trainer().read(motion.trajectory, motion.labels)
        model = make_trainer(seed=seed).fit(data, labels)
        explainer = ocx.Explainer(model, data, seed=seed, progress=False)
        ranks_planted_first = set(explainer.ranking(by="group").index[:5]) == set(
            names[moving_residues]
        )
        robustness, stability = explainer.reliability("shap").loc[
            "shap", ["robustness", "stability"]
        ]
        print(
            f"seed {seed}: Matthews correlation {model.evaluation.mcc:.3f}, planted residues first "
            f"{ranks_planted_first}, robustness {robustness:.3f}, stability {stability:.3f}"
        )


def benchmark_kinase(directory):
    frames = load_kinase(directory)
    atoms = [f"resSeq {number} and name CA" for number in (52, 145)]
    labels = ocx.Thresholds(ocx.DistancesCV("opening", frames.topology, [atoms]), [3.1, 4.0])
    model = make_trainer().fit(frames, labels)
    residues = ocx.residue_table(frames, regions={"LID": "122-159", "NMP": "30-59"})
    explainer = ocx.Explainer(model, frames, progress=False)
    print(model, ocx.residue_maps(explainer, residues).regions.round(2), sep="\n")
    print(
        "The first 20:", residues["region"][explainer.ranking(by="group").index[:20]].value_counts()
    )
    print(explainer.reliability().round(3))


def benchmark_receptor(directory):
    """Check chains, generic residue numbers, and the receptor study's labels."""
    frames = md.load(directory / "gs-b2ar.noH.stride.5.xtc", top=directory / "gs-b2ar.noH.pdb")
    residues = ocx.residue_table(frames, gpcrdb=directory / "adrb2_human.xlsx")
    print(
        residues.groupby("chain").agg(
            residues=("bw", "size"), numbered=("bw", lambda s: sum(s != ""))
        )
    )
    print(residues.loc[["D:ARG131", "D:LEU272", "D:PRO211", "D:ASN51"]])
    atoms = [select_site(frames.topology, site) for site in ("D:131", "D:272")]
    distance = ocx.DistancesCV("TM3-TM6", frames.topology, [atoms])
    try:
        make_trainer().fit(
            frames, ocx.Thresholds(distance, [0.85, 1.4], ["inactive", "between", "active"])
        )
    except InsufficientDataError as error:
        print(error)


def benchmark_large_input(directory):
    """Time a fit on 100,000 frames of 282 residues, read from ten files."""
    all_beads = select_alpha_carbons(md.load(directory / "gs-b2ar.noH.pdb"))
    beads = all_beads.atom_slice(np.arange(all_beads.n_atoms - 282, all_beads.n_atoms))
    motion = plant_motion(beads, MOVING_RESIDUES, 100_000, seed=0)
    labels, sampled_frames = motion.labels, motion.trajectory[::100]
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = [Path(temporary_directory) / f"{i}.dcd" for i in range(10)]
        for i, file in enumerate(files):
            motion.trajectory[10_000 * i : 10_000 * (i + 1)].save(str(file))
        del motion
        models = []
        seconds = measure_cpu_seconds(
            lambda: models.append(make_trainer().fit(files, labels, top=beads.topology)), repeats=1
        )
    print(f"Reading and fit: {seconds:.1f} s, Matthews correlation {models[0].evaluation.mcc:.3f}")
    explainer = ocx.Explainer(models[0], sampled_frames, progress=False)
    for method in explainer.methods:
        print(
            f"{method} of 1,000 frames: {measure_cpu_seconds(getattr(explainer, method), 1):.1f} s"
        )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    parts = {
        "choice": compare_defaults,
        "planted": benchmark_planted_motion,
        "kinase": benchmark_kinase,
        "receptor": benchmark_receptor,
        "size": benchmark_large_input,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--adk", "--b2ar", dest="directory", type=Path, required=True)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.parts:
        parts[name](arguments.directory)
