"""Training and test shots from separate runs, for alanine in vacuum and for NaCl in water."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import mdtraj as md
import numpy as np

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames, as_frames
from ops_committor_xai.systems.system import System

# TPS steps, configurations and shots per configuration.
_ALANINE_SIZES = {"train": (600, 1200, 16), "test": (300, 300, 200)}
_NACL_FRAMES_PER_BLOCK = 10


@dataclass(frozen=True)
class Outcomes:
    """Configurations with equally many shots each, as arrays (configurations, shots)."""

    frames: Frames
    reached_b: np.ndarray
    blocks: np.ndarray
    lengths: np.ndarray
    is_paired: bool = False

    def to_shots(self, rows=slice(None), columns=slice(None)):
        """Build `Shots` from the shots `columns` of the configurations `rows`."""
        outcomes = self.reached_b[rows][:, columns]
        configurations, indices = np.indices(outcomes.shape).reshape(2, -1)
        pair_columns = {"pair": configurations, "direction": 1 - 2 * indices}
        return ocx.Shots.from_outcomes(
            self.frames[rows],
            ("A", "B"),
            configurations,
            outcomes.ravel(),
            source_path=self.blocks[rows][configurations],
            length=self.lengths[rows][:, columns].ravel(),
            **(pair_columns if self.is_paired else {}),
        )

    def compute_error(self, p, rows=slice(None)):
        """Compute the RMS error of `p` without shot noise, and its standard error."""
        observed = self.reached_b.mean(axis=1)
        noise = observed * (1 - observed) / (self.reached_b.shape[1] - 1)
        squares = ((p - observed) ** 2 - noise)[rows]
        error = np.sqrt(max(squares.mean(), 0))
        return error, np.sqrt(error**2 + squares.std() / np.sqrt(len(squares))) - error


@dataclass(frozen=True)
class Problem:
    """A system with its training and test shots."""

    system: System
    train: Outcomes
    test: Outcomes


def load_alanine(directory):
    """Load shots from frames of two independent TPS runs, simulating those that are missing."""
    parts = []
    for seed, (name, sizes) in enumerate(_ALANINE_SIZES.items()):
        path = Path(directory, f"alanine_{name}.npz")
        system = ocx.alanine_dipeptide(seed=seed)
        if not path.exists():
            _simulate_alanine(system, path, *sizes, seed)
        saved = np.load(path)
        frames = Frames(saved["xyz"], None, system.topology)
        parts.append(Outcomes(frames, saved["outcomes"], saved["blocks"], saved["lengths"]))
    return Problem(system, *parts)


def load_nacl(directory):
    """Load ``train.xtc`` with a pair of shots per frame, and ``test.xtc`` with 12 shots."""
    system, saved, parts = ocx.nacl_in_water(), np.load(Path(directory, "outcomes.npz")), []
    for name in ("train", "test"):
        frames = as_frames(md.load(Path(directory, f"{name}.xtc"), top=system.topology.mdtraj))
        blocks = np.arange(len(frames)) // _NACL_FRAMES_PER_BLOCK
        lengths = np.full(saved[name].shape, -1)
        parts.append(Outcomes(frames, saved[name], blocks, lengths, is_paired=name == "train"))
    return Problem(system, *parts)


def _simulate_alanine(system, path, step_count, frame_count, shot_count, seed):
    with tempfile.TemporaryDirectory() as directory:
        system.run_tps(Path(directory, "tps.nc"), step_count, seed=seed, progress=False)
        starts = ocx.starting_points(Path(directory, "tps.nc"), frame_count, progress=False)
    collector = ocx.CommittorCollector(system.engine, system.states, seed=seed, progress=False)
    shots = collector.run(starts, shot_count)
    # The order of completion depends on the lengths, so shuffle each configuration's shots.
    keys = np.random.default_rng(seed).random(len(shots.table)), shots.table["configuration"]
    order = np.lexsort(keys).reshape(-1, shot_count)
    np.savez(
        path,
        xyz=shots.coordinates,
        outcomes=shots.outcomes[order],
        lengths=shots.table["length"].to_numpy()[order],
        blocks=shots.blocks,
    )
