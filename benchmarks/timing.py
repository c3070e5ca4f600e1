"""Timing helpers: each result is a ratio to a peer, from one run on one core."""

import time
from collections.abc import Callable

from threadpoolctl import threadpool_limits


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum single-threaded CPU time of `function`, which is insensitive to load."""
    times = []
    with threadpool_limits(1):
        for _ in range(repeats):
            start = time.process_time()
            function()
            times.append(time.process_time() - start)
    return min(times)


def report_ratio(label: str, our_seconds: float, peer_seconds: float) -> None:
    """Print both times and the speedup over the peer."""
    times = f"ours {our_seconds:9.3g} s   peer {peer_seconds:9.3g} s"
    print(f"{label:<56} {times}   {peer_seconds / our_seconds:8.1f} times")
