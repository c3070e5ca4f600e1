"""Umbrella windows, and the analyses of them and of shots."""

from contextlib import closing
from functools import partial

import numpy as np

import ops_committor_xai as ocx
from benchmarks.scale.cases import register_case
from ops_committor_xai.data.umbrella_windows import Windows
from ops_committor_xai.io.umbrella_file import MAGIC
from ops_committor_xai.utils.journal import Journal, Records
from ops_committor_xai.utils.units import BOLTZMANN

QUIET = {"progress": False}
KT = 300 * BOLTZMANN


def draw_exact_samples(centers, n_samples):
    """Draw independent samples of windows 1 apart, in a harmonic well of 1/50 their stiffness."""
    stiffness, names = np.full(centers.shape, 4 * KT), ("x", "y")[: centers.shape[1]]
    windows = Windows(names, centers, stiffness, np.zeros(len(names)))
    window = np.arange(len(centers)).repeat(n_samples)
    noise = np.random.default_rng(11).normal(size=(len(window), len(names)))
    return ocx.UmbrellaSamples(windows, window, centers[window] / 1.02 + noise / 2.02, 300, 1)


@register_case("reweight, 30 windows", 1000, "samples each")
def prepare_sample_scaling(n_samples):
    return partial(ocx.reweight, draw_exact_samples(np.arange(30.0)[:, None], n_samples), **QUIET)


@register_case("reweight, a plane, 500 samples each", 30, "windows", 10)
def prepare_window_scaling(n_windows):
    centers = np.column_stack(np.divmod(np.arange(n_windows), round(n_windows**0.5))) * 1.0
    return partial(ocx.reweight, draw_exact_samples(centers, 500), **QUIET)


@register_case("free_energy, a surface", 30_000, "samples")
def prepare_free_energy(n_samples):
    equilibrium = ocx.reweight(draw_exact_samples(np.eye(2), n_samples // 2), **QUIET)
    return partial(ocx.free_energy, equilibrium)


def prepare_alanine_windows(n_samples):
    alanine = ocx.alanine_dipeptide()
    phi = ocx.BiasCoordinate.dihedral("phi", [4, 6, 8, 14])
    sampler = ocx.UmbrellaSampler(alanine.engine, phi, "phi.umbrella", steps_per_sample=5, seed=0)
    centers = np.radians(np.arange(-60, 60, 12))
    return partial(sampler.run, alanine.snapshot, centers, 300, n_samples, equilibration=1, **QUIET)


register_case("UmbrellaSampler.run, alanine, 10 windows", 300, "samples each")(
    prepare_alanine_windows
)


@register_case("tst_rate, alanine, 10 windows", 300, "samples each", 100)
def prepare_tst_rate(n_samples):
    alanine, equilibrium = (
        ocx.alanine_dipeptide(),
        ocx.reweight(prepare_alanine_windows(n_samples)(), **QUIET),
    )
    return partial(ocx.tst_rate, equilibrium, alanine.phi, 0, alanine.engine, width=0.2, **QUIET)


def create_salt_windows(n_samples):
    """Write ten windows of NaCl in water, by simulating one segment each and repeating it."""
    salt = ocx.nacl_in_water()
    r = ocx.BiasCoordinate.distance("r", *salt.topology.mdtraj.select("not water"))
    sampler = ocx.UmbrellaSampler(salt.engine, r, "r.umbrella", steps_per_sample=1, seed=0)
    run = partial(sampler.run, salt.snapshot, [0.36] * 10, 1000, equilibration=0, **QUIET)
    run(50)
    with closing(Journal("r.umbrella", MAGIC)) as journal:
        segments = [payload for kind, payload in Records(journal.path, MAGIC) if kind == b"SEGM"]
        for payload in segments * (n_samples // 50 - 1):
            journal.append(b"SEGM", payload)
    return salt, run


@register_case("read_umbrella and a CV of it, 794 atoms, 10 windows", 500, "samples each")
def prepare_read_umbrella(n_samples):
    salt, _ = create_salt_windows(n_samples)
    cv = ocx.BridgingWatersCV("N_B", salt.topology, "element Na", "element Cl")
    return lambda: ocx.read_umbrella("r.umbrella").evaluate_cv(cv)


@register_case("UmbrellaSampler.run, resuming that file", 500, "samples each")
def prepare_resume(n_samples):
    return partial(create_salt_windows(n_samples)[1], n_samples)


def make_committor_data(rows, columns):
    rng = np.random.default_rng(11)
    x = rng.normal(size=(rows, columns))
    n_b = rng.binomial(4, 1 / (1 + np.exp(-2 * x[:, 0])))
    names = [f"x{i}" for i in range(columns)]
    return ocx.CommittorData(x, np.column_stack([4 - n_b, n_b]), names, np.arange(rows) // 5)


@register_case("map_shots", 10_000, "frames")
def prepare_map_shots(rows):
    return partial(ocx.map_shots, make_committor_data(rows, 2), "x0", "x1")


@register_case("correlations, 100 features with 5 CVs", 10_000, "frames")
def prepare_correlations(rows):
    data = make_committor_data(rows, 105)
    return partial(ocx.correlations, data, data.names[5:], data.names[:5])


@register_case("monotone_validation", 10_000, "frames")
def prepare_monotone_validation(rows):
    data = make_committor_data(rows, 1)
    return partial(ocx.monotone_validation, data, data.x[:, 0])
