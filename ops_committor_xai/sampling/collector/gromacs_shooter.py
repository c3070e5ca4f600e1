"""Shooting with OPS's GROMACS engine, with a temporary directory and a seed per shot."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

import numpy as np
from openpathsampling.engines import BaseSnapshot

from ops_committor_xai.data.engines import gromacs
from ops_committor_xai.sampling.collector.shooter import EngineShooter, get_noise_seed
from ops_committor_xai.sampling.collector.tasks import ShotState
from ops_committor_xai.utils.executors import get_worker_thread_count
from ops_committor_xai.utils.processes import kill_descendants, stop_launcher

_INSTABILITY_PATTERN = re.compile(
    r"LINCS warning|not be settled|\bnan\b|not finite|explod|extremely high|too far|not well equil",
    re.IGNORECASE,
)


class GromacsShooter(EngineShooter):
    """Runs the engine's grompp and mdrun commands on a copy of its settings.

    If OPS ran them, all workers would share file names and any fixed ``ld-seed``, and each shot
    would leave a trajectory, an energy file and a log on disk.
    """

    def iter_snapshots(self, start: BaseSnapshot, shot: ShotState) -> Generator[BaseSnapshot]:
        noise_seed = int(np.random.default_rng(get_noise_seed(shot)).integers(2**31))
        start = self.set_velocities(start, shot)
        yield start
        with tempfile.TemporaryDirectory(prefix="committor-shot-") as temporary_directory:
            stem = str(Path(temporary_directory, "shot"))
            self._write_run_input(stem, start, noise_seed, shot.max_length - shot.n_frames)
            command, environment = self._build_mdrun_command(stem, noise_seed)
            with Path(f"{stem}.out").open("wb") as output:
                mdrun = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
            try:
                yield from self._iter_written_frames(stem, mdrun)
            finally:
                if mdrun.poll() is None and not Path(command[0]).name.startswith(("gmx", "mdrun")):
                    stop_launcher(mdrun.pid)
                elif mdrun.poll() is None:
                    kill_descendants(mdrun.pid)  # The executable may be a wrapper script.
                mdrun.kill()
                mdrun.wait()

    def _build_mdrun_command(self, stem: str, run_id: int) -> tuple[list[str], dict[str, str]]:
        """Return the command and its environment."""
        options, environment = self.config.engine.options, dict(os.environ)
        executable = f"{options['gmx_executable']}mdrun"
        arguments = shlex.split(
            options["mdrun_args"].format(prev_traj=run_id - 1, next_traj=run_id)
        )
        has_thread_count = not {"-nt", "-ntomp", "-ntmpi"}.isdisjoint(arguments)
        if not has_thread_count and (thread_count := get_worker_thread_count()):
            arguments += ["-ntomp" if "mpi" in executable else "-nt", str(thread_count)]
        if not {"-nt", "-ntomp"}.isdisjoint(arguments):
            # Dask sets this variable, and mdrun fails if it disagrees with the command line.
            environment.pop("OMP_NUM_THREADS", None)
        return [*shlex.split(executable), "-deffnm", stem, *arguments], environment

    def _write_run_input(self, stem: str, start: BaseSnapshot, seed: int, n_frames: int) -> None:
        engine = self.config.engine
        mdp = gromacs.parse_mdp(engine.mdp_contents)
        mdp |= {
            "ld-seed": str(seed),
            "gen-vel": "no",
            "continuation": "no",  # GROMACS then applies the constraints to our velocities.
            "nstvout": mdp["nstxout"],
            "nsteps": str(n_frames * int(mdp["nstxout"])),
        }
        Path(f"{stem}.mdp").write_text("".join(f"{key} = {value}\n" for key, value in mdp.items()))
        engine.write_frame_to_file(f"{stem}.start.trr", start)
        gromacs.run_grompp(engine, f"{stem}.mdp", f"{stem}.tpr", "-t", f"{stem}.start.trr")

    def _iter_written_frames(
        self, stem: str, mdrun: subprocess.Popen[bytes]
    ) -> Generator[BaseSnapshot]:
        index, start_time = 1, time.monotonic()
        while True:
            has_exited = mdrun.poll() is not None
            try:
                xyz, velocities, box = self.config.engine.read_frame_data(f"{stem}.trr", index)
            except (IndexError, OSError, RuntimeError):  # The frame is missing or incomplete.
                if has_exited:
                    break
                time.sleep(min(0.002 + (time.monotonic() - start_time) / index / 10, 1.0))
                continue
            yield self.locator.build_snapshots(xyz[None], box[None], [velocities])[0]
            index += 1
        output = Path(f"{stem}.out").read_text(errors="replace")
        if not _INSTABILITY_PATTERN.search(output):
            raise OSError(f"gmx mdrun stopped before the shot had ended:\n{output[-2000:]}")
