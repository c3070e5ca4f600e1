import numpy as np
import pytest

import ops_committor_xai as ocx
from benchmarks.reference import tilted


@pytest.fixture(scope="session")
def equilibrium():
    samples = tilted.sample_windows(np.linspace(-0.15, 0.15, 13), 1000)
    return ocx.reweight(samples, progress=False)
