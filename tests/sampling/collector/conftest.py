import gc

import numpy as np
import pytest

from ops_committor_xai.systems.alanine import alanine_dipeptide
from ops_committor_xai.systems.toys import two_wells


@pytest.fixture
def frozen_garbage_collector():
    """Prevent a forked child from crashing when it frees an OpenMM context of its parent."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="package")
def peptide():
    return alanine_dipeptide(seed=1)


@pytest.fixture(scope="package")
def peptide_frames(peptide):
    """Three frames from the middle of a transition path."""
    path = peptide.initial_path(seed=2)
    return [path[int(i)] for i in np.argsort(np.abs(peptide.phi(path)))[:3]]


@pytest.fixture(scope="package")
def wells():
    return two_wells(n_spectators=0, friction=2.5)


@pytest.fixture(scope="package")
def well_frames(wells):
    return wells.build_snapshots([[x, 0.1] for x in (-0.15, -0.05, 0.05, 0.15)])
