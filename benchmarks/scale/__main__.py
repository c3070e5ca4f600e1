"""Time and peak memory of the public features, at their usual size and at ten times it.

    python -m benchmarks.scale [PATTERN...]

Runs the cases of this package whose label matches a regular expression, or all of them.
Each has a fresh process and one thread. Set-up, imports and compilation are not counted.
"""

import importlib
import multiprocessing
import os
import pkgutil
import re
import sys
import warnings
from pathlib import Path

from benchmarks.scale.cases import CASES, measure_case

THREAD_COUNT_VARIABLES = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENMM_CPU_THREADS",
]


def print_row(case):
    warnings.simplefilter("ignore")
    measure_case(case.prepare, case.warm_up_size)
    base, large = (
        measure_case(case.prepare, case.base_size),
        measure_case(case.prepare, 10 * case.base_size),
    )
    cells = " | ".join(f"{seconds:.3g} s, {memory:,.0f} MB" for seconds, memory in (base, large))
    growth = large[0] / base[0]
    print(f"| {case.label} | {case.base_size:,} {case.unit} | {cells} | {growth:.1f} |", flush=True)


if __name__ == "__main__":
    os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, "1"))
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name != "__main__":
            importlib.import_module(f"benchmarks.scale.{module.name}")
    print("| Case | Usual size | At that size | At ten times it | Growth in time |")
    print("|---|---|---|---|---|", flush=True)
    for label, case in CASES.items():
        if any(re.search(pattern, label) for pattern in sys.argv[1:] or [""]):
            process = multiprocessing.get_context("fork").Process(target=print_row, args=[case])
            process.start()
            process.join()
            if process.exitcode:
                print(f"| {label} | failed | | | |", flush=True)
