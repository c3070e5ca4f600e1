"""Campaigns that are killed, or paused, while stock OPS is writing them.

``python kills.py DIRECTORY SUFFIX COUNT`` leaves that many files ``killed<i>``. Next to each is the
engine log of the steps that OPS had saved before the kill.
``python kills.py FILE`` runs a few steps, prints a line, reads a step count, and continues.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from benchmarks.reference import campaigns


def run_until_killed(file, pipe):
    system, _, simulation, _ = campaigns.create_simulation("tps", file)
    log = []
    campaigns.attach_engine_log(system, simulation, log)
    simulation.attach_hook(lambda **_: print(json.dumps(log[-1]), file=pipe), hook_for="after_step")
    simulation.run(10_000)


def kill_once(file, delay):
    read_end, write_end = os.pipe()
    if (child_pid := os.fork()) == 0:
        try:
            run_until_killed(file, os.fdopen(write_end, "w", buffering=1))
        finally:
            os._exit(1)
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        lines = [pipe.readline() for _ in range(4)]
        time.sleep(delay)
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)
        log = [json.loads(line) for line in [*lines, *pipe] if line.endswith("\n")]
    file.with_name(file.name + ".json").write_text(json.dumps(log))


def run_with_pause(file):
    _, storage, simulation, _ = campaigns.create_simulation("tps", file)
    simulation.run(5)
    print("paused", flush=True)
    simulation.run(int(input()))
    storage.close()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run_with_pause(Path(sys.argv[1]))
    else:
        directory, suffix, count = sys.argv[1:]
        if suffix == ".db":
            campaigns.use_simstore()
        delays = random.Random(0)
        for i in range(int(count)):
            kill_once(Path(directory, f"killed{i}{suffix}"), delays.uniform(0, 0.2))
