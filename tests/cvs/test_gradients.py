"""Vector-Jacobian products of the descriptors, against finite differences and autograd."""

from functools import cache

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
import torch
from numpy.testing import assert_allclose

import ops_committor_xai as ocx
from benchmarks.reference import plain_sums
from benchmarks.reference.solutions import BOXES, build_peptide, build_solution, wrap_atoms
from ops_committor_xai.cvs.base import NoGradientError
from ops_committor_xai.cvs.symmetrized import SymmetrizedCV
from ops_committor_xai.frames.frames import Frames


def assert_matches_finite_differences(cv, frames):
    """Compare directional derivatives of a random sum of the columns, each of similar weight."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(4, *frames.xyz.shape))

    def compute(xyz):
        return cv.differentiate(Frames(xyz, frames.box, frames.topology))[0]

    assert_allclose(compute(frames.xyz), cv.compute(frames), rtol=1e-4, atol=1e-4)
    slopes = (
        np.array(
            [compute(frames.xyz + 1e-7 * d) - compute(frames.xyz - 1e-7 * d) for d in directions]
        )
        / 2e-7
    )
    assert np.abs(slopes).max() > 1e-3
    cotangents = rng.normal(size=slopes.shape[1:]) / (slopes.std(axis=(0, 1)) + 1e-3)
    actual = (cv.compute_vjp(frames, cotangents) * directions).sum(axis=(2, 3))
    assert_allclose(actual, (slopes * cotangents).sum(axis=2), rtol=1e-4, atol=1e-4)


def build_potentials(topology):
    system, force = openmm.System(), openmm.NonbondedForce()
    for atom in topology.atoms:
        system.addParticle(1)
        force.addParticle(
            {"O": 0, "M": -1}.get(atom.name, 0.5), 0.3, 0.6 * (atom.name in "O NA CL")
        )
    force.setNonbondedMethod(force.CutoffPeriodic)
    force.setCutoffDistance(0.7)
    force.setUseSwitchingFunction(True)
    force.setSwitchingDistance(0.4)
    system.addForce(force)
    return ocx.SolventPotentialsCV("v", topology, system, atoms=[0, 1]).take([3, 0, 2], "v")


def build_library_cv(function, **keywords):
    return lambda top: ocx.Features(
        [paths.MDTrajFunctionCV("f", function, paths.engines.MDTrajTopology(top), **keywords)]
    )


SOLVENT_CVS = {
    "distances": lambda top: ocx.DistancesCV("r", top, [(0, 1), (0, 90), (5, 100)]),
    "angles": lambda top: ocx.AnglesCV("a", top, [(2, 0, 1), (3, 2, 90)]),
    "coordination": lambda top: ocx.CoordinationCV("n", top, [0, 1, 2], "name O", 0.32),
    "total coordination": lambda top: ocx.CoordinationCV(
        "n", top, "name O", "name O", 0.6, total=True
    ),
    "density": lambda top: ocx.WaterDensityCV("rho", top, 0, 1),
    "bridging": lambda top: ocx.BridgingWatersCV("N_B", top, 0, 1, radius=0.36),
    "s6": lambda top: ocx.HydrationDistanceCV("s6", top, 0),
    "named s6": lambda top: ocx.HydrationDistanceCV("s6", top, 0, exchanging=90),
    "lambda": lambda top: ocx.ExchangeCoordinateCV("lambda", top, 0, 1),
    "exchange angle": lambda top: ocx.ExchangeAngleCV("alpha", top, 0, 1, exchanging=90),
    "shell": lambda top: ocx.Features(
        [ocx.HydrationShellCV("shell", top, 0, 1)]
    ).select_differentiable(),
    "potentials": build_potentials,
    "power mean": lambda top: SymmetrizedCV(
        ocx.DistancesCV("r", top, [(0, 1), (0, 2), (0, 6)]), [[0], [1, 2]], -6
    ),
    "mdtraj distances": build_library_cv(
        md.compute_distances, atom_pairs=[[0, 200]], periodic=False
    ),
    "mdtraj angles": build_library_cv(md.compute_angles, angle_indices=[[0, 200, 2]]),
    "mdtraj dihedrals": build_library_cv(
        md.compute_dihedrals, indices=[[0, 1, 2, 6], [6, 0, 99, 1]]
    ),
}


@pytest.mark.parametrize("box", ["triclinic", "none"])
@pytest.mark.parametrize("name", SOLVENT_CVS)
def test_vjp_matches_finite_differences_in_four_site_water(name, box):
    frames = wrap_atoms(build_solution(box, side=4, sites=4), np.random.default_rng(0))
    assert_matches_finite_differences(SOLVENT_CVS[name](frames.topology), frames)


def test_vjp_matches_finite_differences_for_split_peptide():
    whole = build_peptide([12, 9])
    topology = whole.topology
    frames = Frames(whole.xyz, np.tile(3 * BOXES["triclinic"], (3, 1, 1)), topology)
    features = ocx.Features(
        [
            ocx.DihedralsCV("dihedrals", topology).take(range(1, 100, 3), "dihedrals"),
            ocx.DihedralsCV("virtual", topology, quadruples=[(0, 59, 20, 70)]),
            ocx.DistancesCV("ends", topology, [(0, 59), (0, 104)]),
            ocx.ResiduePositionsCV("positions", build_peptide([12, 9], seed=1), align="name CA"),
        ]
    )
    assert_matches_finite_differences(features, wrap_atoms(frames, np.random.default_rng(0)))


def test_vjp_matches_finite_differences_for_symmetrized_rotor(alanine):
    (cv,) = ocx.choose_features(alanine.atom_slice(range(6)))
    assert "cos 3×" in " ".join(cv.names)
    assert_matches_finite_differences(cv, Frames(alanine.xyz[:, :6].astype(float)))


def test_vjp_of_coordinates_is_cotangents():
    gradient = (
        ocx.CoordinatesCV("x", 3).take([2, 0], "x").compute_vjp(Frames(np.ones((2, 1, 3))), [5, 7])
    )
    assert_allclose(gradient, [[[7, 0, 5]]] * 2)


def compute_acsf_gradient_by_autograd(cv, xyz, box, cotangents):
    """Differentiate the double sums over all neighbors and images in double precision."""
    x, cutoff = torch.tensor(xyz, requires_grad=True), cv.parameters["cutoff"]

    @cache
    def get_neighbors(center, species):
        atoms = np.array(cv.parameters["species"][species])
        images = plain_sums.enumerate_images(xyz[atoms] - xyz[center], box, 2)
        rows, columns = np.nonzero(np.linalg.norm(images, axis=-1) < cutoff)
        d = x[atoms[rows]] - x[center]
        d = d - d.detach() + torch.tensor(images[rows, columns])
        return d / d.norm(dim=1, keepdim=True), d.norm(dim=1)

    total = 0
    for (center, species, eta, shift, *angular), cotangent in zip(
        cv.terms, cotangents, strict=True
    ):
        directions, distances = zip(
            *(get_neighbors(center, index) for index in species), strict=True
        )
        w = [
            torch.exp(-eta * (r - shift) ** 2) * torch.cos(np.pi * r / 2 / cutoff) ** 2
            for r in distances
        ]
        terms = w[0]
        if angular:
            base = (1 + angular[0] * directions[0] @ directions[1].T).clamp(min=1e-30) / 2
            terms = 2 * base ** angular[1] * torch.outer(*w)
            terms = terms.triu(1) if species[0] == species[1] else terms
        total = total + cotangent * terms.sum()
    return torch.autograd.grad(total, x)[0].numpy()


@pytest.mark.parametrize(
    "g5",
    [
        [
            (120, shift, sign, zeta)
            for shift in (0.1, 0.3, 0.5, 0.7)
            for sign in (1, -1)
            for zeta in (1, 4, 64)
        ],
        [(30, 0.3, -0.8, 0.5), (30, 0.3, 1, 2.5)],
        [],
    ],
    ids=["series", "pairs", "G2"],
)
def test_acsf_vjp_matches_autograd_of_double_sum(g5, monkeypatch):
    frames = wrap_atoms(build_solution("triclinic", side=4, sites=4), np.random.default_rng(0))
    cv = ocx.ACSFCV.ion_pair("acsf", frames.topology, 0, 1, g5=g5, cutoff=0.85)
    cotangents = np.random.default_rng(0).normal(size=(2, len(cv.names)))
    cotangents /= [1e5 * column.resolution for column in cv.columns]
    gradient = cv.compute_vjp(frames, cotangents)
    expected = compute_acsf_gradient_by_autograd(cv, frames.xyz[1], frames.box[1], cotangents[1])
    assert_allclose(gradient[1], expected, atol=1e-4 * np.abs(expected).max())
    monkeypatch.setattr("ops_committor_xai.cvs.symmetry._MAX_TAPE_VALUES", 0)
    assert_allclose(cv.compute_vjp(frames, cotangents), gradient)


def test_vjp_is_nan_only_in_frames_with_nan():
    frames = build_solution(side=3)
    frames.xyz[0, 2] = np.nan
    gradient = ocx.CoordinationCV("n", frames.topology, 0, "name O", 0.3).compute_vjp(frames, 1)
    assert np.isnan(gradient[0]).all()
    assert np.isfinite(gradient[1]).all()


def test_features_without_gradient_are_named_and_can_be_dropped():
    frames = build_solution(side=3)
    shell = ocx.HydrationShellCV("shell", frames.topology, 0).take(
        ["s6 Na", "q4 Na first shell"], "shell"
    )
    height = paths.FunctionCV("height", lambda snapshot: snapshot.xyz[0, 2])
    angle = ocx.ExchangeAngleCV("alpha", frames.topology, 0, 1)
    features = ocx.Features([shell, height, angle, ocx.TableCV("table", frames, [0, 1])])
    with pytest.raises(
        NoGradientError, match=r"'q4 Na first shell', 'height', 'alpha', 'table'.*Retrain"
    ):
        features.compute_vjp(frames, 1)
    assert features.select_differentiable().names == ["s6 Na"]
