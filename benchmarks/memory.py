"""Peak memory of reading, analyzing, collecting and extending, as a campaign grows.

    python -m benchmarks.memory DIRECTORY [--atoms N] [--points N...] [--tasks NAME...]

Each campaign is written into DIRECTORY, and deleted afterward. Each task runs in a new process.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ops_committor_xai as ocx
from benchmarks.reference.large_campaign import write_campaign


def read_campaign(file):
    return f"{ocx.read_shots(file, progress=False).n_shots:,} shots"


def analyze_campaign(file):
    analysis = ocx.analyze(file, relaxation=False, progress=False)
    analysis.write(file.with_name("results"))
    return f"{len(analysis.data.names)} features, led by {list(analysis.ranking.index[:1])}"


def collect_shots(file):
    """Shoot once from every shooting point of the campaign, for two frames at most."""
    setup = ocx.load_setup(file, sampling=False)
    options = {"max_length": 2, "max_failures": 1.0, "platform": "CPU", "progress": False}
    collector = ocx.CommittorCollector(setup.engine, setup.states, f"{file}.shots", **options)
    shots = collector.run(ocx.read_shots(file, progress=False).frames, 1, pairs=False)
    return f"{len(shots):,} configurations"


def extend_campaign(file):
    """Train on all shots, and add one step for each 50 of the campaign."""
    step_count = max(len(ocx.read_shots(file, progress=False)) // 50, 1)
    ocx.extend_campaign(file, step_count, platform="CPU", seed=0, progress=False)
    return f"{step_count} steps"


TASKS = {
    "read_shots": read_campaign,
    "analyze": analyze_campaign,
    "collect": collect_shots,
    "extend": extend_campaign,
}


def run_task(name, file):
    """Run a task, and print its result, its peak resident bytes and its CPU seconds."""
    result = TASKS[name](Path(file))
    # Linux carries ru_maxrss over from the parent process, but not this value.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(json.dumps([result, peak, time.process_time()]))


def measure_task(name, file):
    code = f"from benchmarks.memory import run_task; run_task({name!r}, {str(file)!r})"
    command = [sys.executable, "-W", "ignore", "-c", code]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--atoms", type=int, default=50_000)
    parser.add_argument("--points", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    arguments = parser.parse_args()
    previous = {}
    for point_count in arguments.points:
        size = point_count * arguments.atoms * 12
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            write_campaign(file := Path(directory, "tps.nc"), point_count, arguments.atoms)
            for name in arguments.tasks:
                result, peak, seconds = measure_task(name, file)
                growth = ""
                if name in previous:
                    fraction = (peak - previous[name][0]) / (size - previous[name][1])
                    growth = f", growth {fraction:.1%} of the added coordinates"
                previous[name] = peak, size
                print(
                    f"{name:<10} {point_count:>6,} points ({size / 1e9:.2f} GB): peak "
                    f"{peak / 1e9:.2f} GB{growth}; {seconds:.0f} s of CPU; {result}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
