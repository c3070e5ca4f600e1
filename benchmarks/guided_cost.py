"""The CPU time that selecting and learning add to a step, over 10,000 steps on a toy.

python -m benchmarks.guided_cost
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import ops_committor_xai as ocx
from benchmarks.reference.channels import build_coordinates_cv, build_sampler
from ops_committor_xai.systems.toys import curved_wells
from ops_committor_xai.utils.seeding import seed_ops

N_STEPS = 10_000
WINDOWS = [(0, 1000), (1000, 2500), (2500, 5000), (5000, N_STEPS)]


def main():
    torch.set_num_threads(1)
    system = curved_wells(friction=2.5)
    selector = ocx.CommittorSelector(build_coordinates_cv(system), seed=0)
    scheme = ocx.GuidedShootingMoveScheme(system.network, selector, system.engine, seed=0)
    hook = ocx.CommittorTrainingHook(selector, progress=False)
    sampler = build_sampler(scheme, system.initial_path(0))
    sampler.save_frequency = 100
    seconds = np.zeros((2, N_STEPS + 1))

    def wrap_with_timer(row, method):
        def call_timed(*args, **kwargs):
            start = time.process_time()
            result = method(*args, **kwargs)
            seconds[row, sampler.step] += time.process_time() - start
            return result

        return call_timed

    for name in ("pick", "probability_ratio"):
        setattr(selector, name, wrap_with_timer(0, getattr(selector, name)))
    for name in hook.implemented_for:
        sampler.attach_hook(wrap_with_timer(1, getattr(hook, name)), hook_for=name)
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1), seed_ops(0):
        selector.logbook.attach_file(Path(directory, "tps.nc"))
        sampler.run(N_STEPS)
        selector.logbook.close()
    versions = hook.history["model_version"].to_numpy()
    for first, last in WINDOWS:
        selecting, learning = 1000 * seconds[:, first + 1 : last + 1].mean(axis=1)
        print(
            f"steps {first + 1:>5} to {last:>5}: selecting {selecting:.2f} ms, learning "
            f"{learning:.2f} ms per step; model {versions[last - 1]}"
        )


if __name__ == "__main__":
    main()
