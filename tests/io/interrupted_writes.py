"""write_cv under a kill and under a full disk: ``python interrupted_writes.py FILE STRIDE``.

It is killed before every STRIDE-th line of the code that touches files, and then runs out of
space while copying and while appending. Each time the file must be the original, byte for byte,
or else complete. Prints how each attempt ended.
"""

import filecmp
import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import ops_committor_xai as ocx
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.io.cv_writer import write_cv

TRACED_FILES = ("campaign_editing.py", "atomic_files.py", "appending.py")


def kill_at_line(line):
    counter = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(TRACED_FILES):
            return None
        if event == "line" and next(counter) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def attempt_write(file, original, inject_failure, parameter):
    if (child_pid := os.fork()) == 0:
        exit_code = 2
        try:
            inject_failure(parameter)
            write_cv(file, CoordinatesCV("position", 2), progress=False)
            exit_code = 0
        except OSError as error:
            exit_code = 1 if "out=" in str(error) else 2
        finally:
            os._exit(exit_code)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    filecmp.clear_cache()
    if filecmp.cmp(file, original, shallow=False):
        return exit_code, "original"
    assert ocx.read_shots(file).featurize(["position"]).x.shape[1] == 2
    backup = file.with_name(file.name + ".bak")
    assert filecmp.cmp(backup, original, shallow=False)
    backup.replace(file)
    return exit_code, "complete"


if __name__ == "__main__":
    file, stride = Path(sys.argv[1]), int(sys.argv[2])
    original = shutil.copy(file, file.with_name("pristine"))
    size = file.stat().st_size
    full = [attempt_write(file, original, limit_file_size, limit) for limit in (size // 2, size)]
    kills = []
    while not kills or kills[-1][0] < 0:
        kills.append(attempt_write(file, original, kill_at_line, len(kills) * stride))
    print(json.dumps({"full": full, "kills": kills}))
