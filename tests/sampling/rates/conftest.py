import pytest

from benchmarks.reference.rate_toys import CompiledSampler, RateToy, X, Y


@pytest.fixture(scope="session")
def tilted_toy():
    return RateToy(barrier=7.0, tilt=1.0)


@pytest.fixture(scope="session")
def tilted_run(tilted_toy, tmp_path_factory):
    """A rate file of 6,000 shots along the true coordinate, and its result."""
    path = tmp_path_factory.mktemp("rates") / "tilted.rates"
    sampler = CompiledSampler(tilted_toy, path, coordinate=X, cvs=[Y], seed=0)
    return path, sampler.run(tilted_toy.build_path(), 6000)
