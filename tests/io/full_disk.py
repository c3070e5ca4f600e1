"""``python full_disk.py FILE BYTES`` runs stock OPS until FILE has grown by BYTES, and fails."""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.reference import campaigns

file = Path(sys.argv[1])
system, storage, simulation, _ = campaigns.create_simulation("alanine_committor", file)
log = []
campaigns.attach_engine_log(system, simulation, log)
simulation.hooks["after_step"].reverse()  # The step that fails to be saved is logged too.


def limit_file_size(step_number, **_):
    if step_number == 3:
        limit = file.stat().st_size + int(sys.argv[2])
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
simulation.attach_hook(limit_file_size, hook_for="after_step")
simulation.save_frequency = 1
with suppress(RuntimeError):
    simulation.run(500)
file.with_name(file.name + ".json").write_text(json.dumps(log))
os._exit(0)  # HDF5 would try to flush again.
