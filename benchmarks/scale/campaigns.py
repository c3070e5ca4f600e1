"""Reading, extending and writing to campaigns of alanine dipeptide, and the collector's file.

Stock OPS generates the campaigns once, in minutes, in ``ocx-campaigns`` in the temporary directory.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import openpathsampling as paths

import ops_committor_xai as ocx
from benchmarks.reading import CAMPAIGN_SCRIPT
from benchmarks.scale.cases import register_case
from benchmarks.scale.states import prepare_command
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.collector.recorder import ShotRecorder

QUIET = {"progress": False}


def copy_campaign(n_steps, suffix=".nc"):
    """Copy the campaign into the current directory."""
    directory = Path(tempfile.gettempdir(), "ocx-campaigns", str(n_steps))
    if not (directory / f"alanine{suffix}.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [sys.executable, CAMPAIGN_SCRIPT, directory, suffix, f"alanine:{n_steps}"], check=True
        )
    return shutil.copy(directory / f"alanine{suffix}", f"tps{suffix}")


def build_dihedrals_cv():
    return ocx.DihedralsCV("dihedrals", ocx.alanine_dipeptide().topology)


def train_model(file):
    return ocx.CommittorTrainer(**QUIET).fit(file, validate=False)


def prepare_write_cv(file):
    return partial(ocx.write_cv, file, train_model(file).to_cv("q"), **QUIET)


def prepare_load_cv(file):
    prepare_write_cv(file)()
    return partial(ocx.load_cv, file, "q")


def prepare_sort_mechanisms(file):
    ranges = {"low": (-np.pi, -0.5), "high": (-0.5, np.pi)}
    options = {"coordinate": train_model(file), "frame_time": 0.05, **QUIET}
    return partial(ocx.sort_mechanisms, file, ocx.alanine_dipeptide().psi, ranges, **options)


def prepare_windowed_starting_points(file):
    window = ocx.alanine_dipeptide().phi, -0.2, 0.2
    return partial(ocx.starting_points, file, 100, window=window, **QUIET)


JOBS = {
    "read_shots": lambda file: partial(ocx.read_shots, file, **QUIET),
    "featurize": lambda file: ocx.read_shots(file, **QUIET).featurize,
    "read_paths and every path's frames": lambda file: lambda: sum(map(len, ocx.read_paths(file))),
    "load_setup": lambda file: partial(ocx.load_setup, file),
    "write_cv": prepare_write_cv,
    "load_cv": prepare_load_cv,
    "starting_points": lambda file: partial(ocx.starting_points, file, 100),
    "starting_points in a window": prepare_windowed_starting_points,
    "read_trajectories": lambda file: partial(
        ocx.read_trajectories, file, [build_dihedrals_cv()], **QUIET
    ),
    "sort_mechanisms": prepare_sort_mechanisms,
    "extend_campaign by 50 steps": lambda file: partial(ocx.extend_campaign, file, 50, **QUIET),
}


def prepare_campaign_job(job, suffix, n_steps):
    return job(copy_campaign(n_steps, suffix))


for name, job in JOBS.items():
    for suffix in (".nc", ".db"):
        register_case(f"{name}, {suffix}", 200, "steps", 200)(
            partial(prepare_campaign_job, job, suffix)
        )


def create_extended_campaign(n_steps):
    return ocx.extend_campaign(copy_campaign(200), n_steps, **QUIET).path


@register_case("extend_campaign", 50, "new steps")
def prepare_extend_campaign(n_steps):
    return partial(create_extended_campaign, n_steps)


@register_case("weighted_paths", 50, "steps")
def prepare_weighted_paths(n_steps):
    steps = paths.Storage(str(create_extended_campaign(n_steps)), "r").steps
    return partial(ocx.weighted_paths, steps)


def build_collector(n_frames):
    alanine = ocx.alanine_dipeptide()
    frames = ocx.starting_points(copy_campaign(2000), n_frames)
    collector = ocx.CommittorCollector(alanine.engine, alanine.states, "more.shots", **QUIET)
    return collector, frames


@register_case("CommittorCollector.run, 4 shots per frame", 200, "frames")
def prepare_collector_run(n_frames):
    collector, frames = build_collector(n_frames)
    return partial(collector.run, frames, 4)


@register_case("committor-xai collect, 4 shots per frame", 200, "frames")
def prepare_collect_command(n_frames):
    return prepare_command(
        "collect", copy_campaign(2000), "--frames", str(n_frames), "--shots", "4"
    )


@register_case("CommittorCollector.aimless", 300, "shots")
def prepare_aimless(n_shots):
    collector, frames = build_collector(4)
    return partial(collector.aimless, frames, n_shots)


@register_case("CommittorCollector.learn", 1000, "shots", 400)
def prepare_learn(n_shots):
    collector, frames = build_collector(max(n_shots // 4, 300))
    return partial(collector.learn, frames, shots=n_shots)


def create_shot_file(n_frames):
    """Write 50 synthetic shots per frame of NaCl in water, and return the collector and frames."""
    salt, rng = ocx.nacl_in_water(), np.random.default_rng(0)
    copies = ocx.starting_points([salt.snapshot], 1).frames[np.zeros(n_frames, int)]
    frames = Frames(copies.xyz + rng.normal(0, 1e-4, copies.xyz.shape), copies.box, copies.topology)
    collector = ocx.CommittorCollector(salt.engine, salt.states, "salt.shots", **QUIET)
    collector.run(frames[:1], 1)
    recorder = ShotRecorder({}, "salt.shots")
    shots = recorder.get_pending_shots(
        recorder.register_frames(frames, np.arange(n_frames) // 10), 50, False
    )
    shots["outcome"], shots["length"] = rng.integers(2, size=len(shots)), 10
    for batch in np.array_split(shots, n_frames):
        recorder.store.append(b"SHOT", batch.tobytes())
    recorder.close()
    return collector, frames


@register_case("read_shots, .shots, 794 atoms, 50 shots per frame", 2000, "frames")
def prepare_read_shot_file(n_frames):
    create_shot_file(n_frames)
    return partial(ocx.read_shots, "salt.shots")


@register_case("CommittorCollector.run, resuming that file", 2000, "frames")
def prepare_resume(n_frames):
    collector, frames = create_shot_file(n_frames)
    return partial(collector.run, frames, 50)
