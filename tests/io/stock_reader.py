"""Open files with stock OPS, without this package.

``python stock_reader.py NAME CAMPAIGN[:COMPANION]...`` prints, for each, the number of steps and
the CV's value and the coordinates for every frame of every trial. Pass ``.nc`` files first.
"""

import json
import sys

import numpy as np
import openpathsampling as paths

sys.modules["ops_committor_xai"] = None


def open_storage(file):
    if file.endswith(".nc"):
        return paths.Storage(file, "r")
    from openpathsampling.experimental.storage import Storage, monkey_patch_all

    monkey_patch_all(paths)
    return Storage(file, "r")


def read_cv_values(name, campaign, companion=None):
    storage = open_storage(campaign)
    cv = (open_storage(companion) if companion else storage).cvs[name]
    trials = [trial.trajectory for step in storage.steps for trial in step.change.canonical.trials]
    frames = [frame for trial in trials for frame in trial]
    return {
        "steps": len(storage.steps),
        "values": np.array([cv(frame) for frame in frames], dtype=float).tolist(),
        "xyz": [frame.xyz.tolist() for frame in frames],
    }


if __name__ == "__main__":
    name, *entries = sys.argv[1:]
    print(json.dumps([read_cv_values(name, *entry.split(":")) for entry in entries]))
