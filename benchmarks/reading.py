"""read_shots against stock Storage with ShootingPointAnalysis, and the cost of write_cv.

    python -m benchmarks.reading DIRECTORY [CAMPAIGN...]

Runs stock two-way TPS for 2,000 steps into DIRECTORY, unless the files exist.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import openpathsampling as paths

import ops_committor_xai as ocx
from benchmarks.timing import measure_cpu_seconds, report_ratio
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.ops.opening import open_ops
from ops_committor_xai.utils.subprocess_worker import run_in_subprocess

CAMPAIGNS = ["tps.nc", "alanine.nc", "tps.db"]
N_STEPS = 2000
CAMPAIGN_SCRIPT = Path(__file__).parent / "reference" / "campaigns.py"


def open_storage(file):
    if file.suffix == ".nc":
        return paths.Storage(str(file), "r")
    from openpathsampling.experimental.storage import Storage, monkey_patch_all

    monkey_patch_all(paths)
    return Storage(str(file), "r")


def run_stock_analysis(file):
    """Return OPS's counts per configuration, and its CPU time without imports."""
    open_storage(file).close()
    start = time.process_time()
    storage = open_storage(file)
    network = storage.networks[0]
    analysis = paths.ShootingPointAnalysis(
        storage.steps, network.initial_states + network.final_states, error_if_no_state=False
    )
    seconds = time.process_time() - start
    counts = {
        Frames(snapshot.xyz[None]).compute_fingerprints()[0]: Counter(
            {state.name: n for state, n in analysis[snapshot].items()}
        )
        for snapshot in analysis.hash_representatives.values()
    }
    return counts, seconds


def compare_with_stock(file):
    # The child process cannot import the function from __main__.
    from benchmarks.reading import run_stock_analysis

    expected, peer = run_in_subprocess(run_stock_analysis, file, description="running stock OPS")
    shots = ocx.read_shots(file, progress=False)
    ours = measure_cpu_seconds(lambda: ocx.read_shots(file, progress=False).counts, repeats=5)
    counts = {
        key: Counter(dict(zip(shots.state_names, row, strict=True)))
        for key, row in zip(shots.frames.compute_fingerprints(), shots.counts, strict=True)
    }
    agreement = "the same counts" if counts == expected else "DIFFERENT COUNTS"
    report_ratio(f"{file.name}: {shots.n_shots} shots, {agreement}", ours, peer)


def time_writing(file):
    """Time write_cv of a trained model into a copy of the campaign, with values for all frames."""
    cv = ocx.CommittorTrainer(progress=False).fit(file, validate=False).to_cv("q")
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy = shutil.copy(file, temporary_directory)
        seconds = measure_cpu_seconds(lambda: ocx.write_cv(copy, cv, progress=False), repeats=1)
    with open_ops(file) as opened:
        frames = sum(map(len, opened.iter_snapshot_ids()))
    print(f"{file.name}: write_cv for {frames} frames takes {seconds:.2f} s")


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(exist_ok=True)
    for file in (directory / name for name in sys.argv[2:] or CAMPAIGNS):
        if not file.exists():
            command = [
                sys.executable,
                CAMPAIGN_SCRIPT,
                directory,
                file.suffix,
                f"{file.stem}:{N_STEPS}",
            ]
            subprocess.run(command, check=True)
        compare_with_stock(file)
        time_writing(file)
