import matplotlib
import matplotlib.pyplot as plt
import mdtraj as md
import numpy as np
import openpathsampling as paths
import pytest
from scipy.special import expit

import ops_committor_xai as ocx
from ops_committor_xai.cvs.coordinates import CoordinatesCV
from ops_committor_xai.systems import toys
from ops_committor_xai.systems.alanine import STRUCTURE
from ops_committor_xai.systems.planted import plant_motion, villin
from ops_committor_xai.systems.wells import Wells
from tests.models.committor import planted as planted_committors

matplotlib.use("Agg")


def pytest_runtest_setup():
    """Clear OPS's global cache of interface CVs, which fails on two CVs of the same name."""
    paths.InterfaceSet._reset()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def alanine_campaign(tmp_path_factory):
    """A stock two-way TPS campaign of 200 steps. Copy it before changing it."""
    path = tmp_path_factory.mktemp("campaign") / "tps.nc"
    ocx.alanine_dipeptide(seed=0).run_tps(path, 200, seed=0, progress=False)
    return path


@pytest.fixture
def alanine():
    """Five shaken frames of capped alanine, with no box."""
    structure = md.load(STRUCTURE)
    noise = np.random.default_rng(0).normal(0, 0.02, (5, 22, 3))
    return md.Trajectory(structure.xyz + noise, structure.topology)


@pytest.fixture(scope="session")
def wells():
    return Wells((9, 8, 7), n_noise=4)


@pytest.fixture(scope="session")
def walks(wells):
    return [wells.simulate(20_000, seed) for seed in range(3)]


@pytest.fixture(scope="session")
def tsdar(walks):
    return ocx.TSDARTrainer(3, lag=5, progress=False).fit(walks)


@pytest.fixture(scope="session")
def moving():
    """The indices of the residues that the planted motion shifts."""
    return np.array([12, 13, 14])


@pytest.fixture(scope="session")
def planted(moving):
    return plant_motion(villin(), moving, 2000, shift=0.3, seed=0)


@pytest.fixture(scope="session")
def planted_data(planted):
    return ocx.ClassifierTrainer(progress=False).read(planted.trajectory, planted.labels)


@pytest.fixture(scope="session")
def classifier(planted_data):
    return ocx.ClassifierTrainer(progress=False).fit(*planted_data)


@pytest.fixture(scope="session")
def curved_data():
    return planted_committors.draw_shots(
        planted_committors.compute_nonlinear_q, 1000, 12, blocks=np.arange(1000) // 10
    )


@pytest.fixture(scope="session")
def curved_model(curved_data):
    return planted_committors.fit_model(curved_data)


@pytest.fixture(scope="session")
def toy():
    return toys.two_wells(n_spectators=2)


@pytest.fixture(scope="session")
def toy_model(toy):
    """A model that evaluates the toy's frames, with q close to the first coordinate."""
    x = planted_committors.draw_points(500)
    features = ocx.Features([CoordinatesCV("position", 4)])
    return planted_committors.fit_model(
        ocx.CommittorData(
            x, planted_committors.draw_counts(expit(2 * x[:, 0]), 10), features=features
        )
    )
