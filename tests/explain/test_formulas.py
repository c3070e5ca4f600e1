import copy
import dataclasses
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import mdtraj as md
import numpy as np
import openmm
import pytest
import torch

import ops_committor_xai as ocx
from ops_committor_xai.data.state_samples import StateSamples
from ops_committor_xai.explain.formulas.expression import FUNCTIONS, Expression, Factor
from ops_committor_xai.explain.formulas.formula import Formula
from ops_committor_xai.models.networks import build_linear_layer
from ops_committor_xai.utils.units import strip_units
from tests.explain.planted import (
    FunctionModule,
    PlantedModel,
    create_explainer,
    sample_normal,
    sample_shots,
)

INJECTION_NAME = 'a]\nPRINT FILE=x; $\\input{b}_%"<i>'


@pytest.mark.parametrize(
    ("function", "n_terms"),
    [
        (lambda a, b, c, *_: 0.5 + 1.5 * a - 0.7 * b * c, 2),
        (lambda a, b, c, *_: a - 0.6 * (b - 0.8) ** 2 + 0.3 * c, 3),
        (lambda a, b, *_: a + 1.5 * torch.tanh((b + 0.4) / 0.7), 2),
    ],
)
def test_distill_recovers_planted_formula(function, n_terms):
    explainer = create_explainer(FunctionModule(function), 8, sample_normal(500, 8))
    result, x = explainer.distill(n_terms), sample_normal(200, 8, 1)
    np.testing.assert_allclose(
        result[n_terms].q(x), explainer.model.compute_outputs(x)[:, 0], atol=0.03
    )
    assert result.table["kept"][n_terms] > 0.999


def test_distill_stops_at_exact_fit_and_formats_formula():
    x = sample_normal(400, 3) * [1, 1e-3, 1] + [0, 300, 0]
    network = FunctionModule(lambda a, b, c: 0.25 + 2 * a - c)
    result = create_explainer(network, 3, x).distill()
    assert [formula.n_terms for formula in result] == [1, 2]
    assert result[2].text == "q = 0.25 + 2*x0 - 1*x2"
    assert result[2].latex == r"q = 0.25 + 2\,\text{x0} - 1\,\text{x2}"


def test_distill_rounding_preserves_feature_with_large_mean():
    x = sample_normal(400, 2)
    data = sample_shots(x * [1e-3, 1] + [300, 0], x[:, 0] + x[:, 1])
    model = ocx.CommittorTrainer(preset="linear", progress=False).fit(data, validate=False)
    formula = ocx.Explainer(model, data, progress=False).distill(2)[2]
    np.testing.assert_allclose(formula.q(data), model.q(data), atol=0.01)


def test_distill_held_out_losses_match_independent_shots(correlated_explainer, correlated_data):
    result = correlated_explainer.distill(4)
    assert result.best.n_terms == 3
    x = sample_normal(20_000, 12, 5)
    x[:, 3] = x[:, 0] + 0.05 * x[:, 3]
    test_data = sample_shots(
        x, 1.5 * x[:, 0] - 0.8 * x[:, 1] + 0.6 * x[:, 1] * x[:, 2], names=correlated_data.names
    )
    for formula, row in zip(result, result.table.itertuples(), strict=False):
        p = formula.committor(test_data)
        loss = -np.sum(test_data.counts * np.log([1 - p, p]).T) / test_data.n_shots
        assert loss == pytest.approx(row.loss, abs=3 * row.loss_error)
    for export in (lambda: result.best.to_plumed(), lambda: result.best.to_openmm(openmm.System())):
        with pytest.raises(ValueError, match="not a distance, angle or dihedral"):
            export()
    with pytest.raises(ValueError, match="model of a table"):
        result.best.to_cv("q")


@pytest.fixture(scope="module")
def frames():
    """Perturbed alanine dipeptide in a triclinic box, with atoms in random periodic images."""
    system, rng = ocx.alanine_dipeptide(), np.random.default_rng(0)
    xyz = strip_units(system.snapshot.coordinates) + rng.normal(0, 0.02, (6, 22, 3))
    box = np.array([[3, 0, 0], [1, 3, 0], [-0.5, 0.5, 3]], dtype=np.float32)
    perturbed = md.Trajectory(xyz + rng.integers(-1, 2, (6, 22, 3)) @ box, system.topology.mdtraj)
    perturbed.unitcell_vectors = np.tile(box, (6, 1, 1))
    return perturbed


@pytest.fixture(scope="module")
def formula(frames):
    """A formula that uses every function and every kind of column."""
    features = ocx.Features(
        [
            ocx.DistancesCV("distances", frames.topology, [[5, 17], [1, 18]], minimum_image=True),
            ocx.AnglesCV("angles", frames.topology, [[6, 8, 14]]),
            ocx.DihedralsCV("dihedrals", frames.topology),
        ]
    )
    distance, _, angle, sine, cosine = features.columns[:5]
    phi = features.columns[features.names.index("sin phi ALA2")]
    products = [(Factor(distance, function, -0.1, 0.7),) for function in FUNCTIONS]
    products += [
        (Factor(angle, "linear", 1.9), Factor(sine)),
        (Factor(cosine, "square"), Factor(phi)),
    ]
    coefficients = tuple(np.round(np.linspace(-1.5, 2, len(products)), 3))
    model = PlantedModel(
        build_linear_layer(np.ones((1, len(features.names))), [0]), features.columns
    )
    model.features = features
    return Formula(Expression(-2e-5, coefficients, tuple(products)), model, "B")


def _create_context(formula, frames, *arguments, **parameters):
    system = openmm.System()
    for _ in range(frames.n_atoms):
        system.addParticle(1)
    system.setDefaultPeriodicBoxVectors(*frames.unitcell_vectors[0].astype(float))
    periodic = openmm.HarmonicBondForce()
    periodic.setUsesPeriodicBoundaryConditions(True)
    system.addForce(periodic)
    system.addForce(formula.to_openmm(system, *arguments, **parameters))
    reference = openmm.Platform.getPlatformByName("Reference")
    return openmm.Context(system, openmm.VerletIntegrator(0.001), reference)


def _iter_energies(context, frames):
    for xyz in frames.xyz:
        context.setPositions(xyz)
        yield strip_units(context.getState(energy=True).getPotentialEnergy())


def test_to_openmm_matches_formula_and_bias(formula, frames):
    q = formula.q(frames)
    np.testing.assert_allclose(
        list(_iter_energies(_create_context(formula, frames), frames)), q, atol=1e-4
    )
    biased = _create_context(formula, frames, "k*(q - q0)^2/2", k=10, q0=0.5)
    np.testing.assert_allclose(list(_iter_energies(biased, frames)), 5 * (q - 0.5) ** 2, rtol=1e-4)


@pytest.mark.skipif(not shutil.which("plumed"), reason="PLUMED is not installed")
def test_to_plumed_matches_formula(formula, frames, tmp_path):
    box = " ".join(map(str, frames.unitcell_vectors[0].ravel()))
    lines = [f"22\n{box}\n" + "".join(f"X {x} {y} {z}\n" for x, y, z in xyz) for xyz in frames.xyz]
    (tmp_path / "frames.xyz").write_text("".join(lines))
    (tmp_path / "plumed.dat").write_text(formula.to_plumed("rc") + "PRINT ARG=rc FILE=COLVAR\n")
    command = ["plumed", "--no-mpi", "driver", "--ixyz", "frames.xyz"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "COLVAR")[:, 1], formula.q(frames), atol=1e-4)


def test_python_force_of_formula_has_the_forces_of_the_native_force(formula, frames):
    # The bonds of this System are periodic, so a whole-molecule distance is not native.
    whole = ocx.DistancesCV("distances", frames.topology, [[5, 17], [1, 18]])
    model = copy.copy(formula.model)
    model.features = ocx.Features([whole, *formula.model.features.cvs[1:]])
    contexts = [
        _create_context(f, frames) for f in (formula, Formula(formula.expression, model, "B"))
    ]
    assert [isinstance(c.getSystem().getForce(1), openmm.PythonForce) for c in contexts] == [
        False,
        True,
    ]
    forces = []
    for context in contexts:
        context.setPositions(frames.xyz[0])
        forces.append(strip_units(context.getState(forces=True).getForces(asNumpy=True)))
    np.testing.assert_allclose(*forces, rtol=1e-6, atol=1e-6)


def _fit_with_state_frames(state_x, labels):
    """Fit q = 2 sin θ near θ = 0, and declare the angles `state_x` as frames in the states."""
    rng = np.random.default_rng(0)
    columns = [
        ocx.Column(f"{f} a", "a", atoms=range(4), kind=f"{f}_dihedral") for f in ("sin", "cos")
    ]
    theta = rng.uniform(-0.6, 0.6, 400)
    x, state_x = (np.column_stack([np.sin(angles), np.cos(angles)]) for angles in (theta, state_x))
    n_b = rng.binomial(20, (1 + np.tanh(2 * x[:, 0])) / 2)
    counts, samples = np.column_stack([20 - n_b, n_b]), StateSamples(state_x, labels)
    data = ocx.CommittorData(x, counts, columns, np.arange(400), state_samples=samples)
    model = ocx.CommittorTrainer(progress=False).fit(data)
    return ocx.Explainer(model, data, progress=False).distill(3), samples


def test_distill_repairs_formulas_in_states_or_refuses_export():
    # State B extends beyond π, where sin θ has the sign of A.
    angles = np.concatenate([np.linspace(-1.6, -1, 40), np.linspace(1, 3.6, 80)])
    formulas, samples = _fit_with_state_frames(angles, angles > 0)
    for formula in formulas:
        is_wrong = (formula.committor(samples.x) > 0.5) != samples.labels
        assert formula.misassigned_fraction == pytest.approx(is_wrong.mean())
    assert formulas.best.misassigned_fraction == 0
    assert "TORSION" in formulas.best.to_plumed()
    assert abs(formulas.best.q(np.array([[0.0, 1.0]]))[0]) < 0.25

    # No formula separates states that overlap in its features.
    angles = np.concatenate([angles, np.linspace(2, 2.2, 10) - 2 * np.pi])
    wrong = _fit_with_state_frames(angles, angles > 0)[0][1]
    for export in (
        wrong.to_plumed,
        lambda: wrong.to_openmm(openmm.System()),
        lambda: wrong.to_cv("q"),
    ):
        with pytest.raises(ValueError, match="wrong side of ½"):
            export()


def test_formula_from_shots_without_state_frames_is_exported_only_after_check(alanine_campaign):
    shots = ocx.read_shots(alanine_campaign)
    names, labels = shots.state_names, shots.state_labels
    inside = {name: shots.state_frames[labels == label] for label, name in enumerate(names)}
    shots = dataclasses.replace(shots, state_frames=None, state_labels=labels[:0])
    sine = ocx.DihedralsCV("dihedrals", shots.topology).column("sin phi ALA2")
    model = ocx.CommittorTrainer(sine, "linear", progress=False).fit(shots)
    formula = ocx.Explainer(model, shots, progress=False).distill(1).best
    with pytest.raises(ocx.InsufficientDataError, match="check_states"):
        formula.to_plumed()
    assert "TORSION" in formula.check_states(inside).to_plumed()
    swapped = formula.check_states(dict(zip(names[::-1], inside.values(), strict=True)))
    with pytest.raises(ValueError, match="wrong side of ½ for 100%"):
        swapped.to_plumed()


def test_formula_cv_computes_only_used_columns(formula, frames):
    cv = pickle.loads(pickle.dumps(formula.to_cv("rc")))
    np.testing.assert_allclose(cv(frames), formula.q(frames), atol=1e-6)
    assert "psi" not in cv.to_dict()["definition"]


def test_formula_cv_loads_version_1(formula, frames):
    stored = json.loads(Path(__file__).with_name("formula_cv_v1.json").read_text())
    np.testing.assert_allclose(
        ocx.FormulaCV.from_dict(stored)(frames), formula.q(frames), atol=1e-6
    )


def test_formula_exports_escape_feature_names():
    column = ocx.Column(INJECTION_NAME, atoms=(0, 1), kind="distance")
    model = PlantedModel(build_linear_layer(np.ones((1, 1)), [0]), [column])
    injected = Formula(Expression(0, (1.0,), ((Factor(column),),)), model, "B")
    assert injected.text == r'q = 0 + 1*[a\]\nPRINT FILE=x; $\input{b}_%"<i>]'
    assert r"\$\textbackslash{}input\{b\}\_\%" in injected.latex
    actions = [line for line in injected.to_plumed().splitlines() if not line.startswith("#")]
    assert actions == [
        "q_v1: DISTANCE ATOMS=1,2",
        "q: CUSTOM ARG=q_v1 VAR=v1 FUNC=0+1*v1 PERIODIC=NO",
    ]
    force = injected.to_openmm(ocx.alanine_dipeptide().engine.system)
    assert force.getEnergyFunction() == "q; q=0+1*v1; v1=distance(p1,p2)"
    assert not force.usesPeriodicBoundaryConditions()
    with pytest.raises(ValueError, match="must be a letter"):
        injected.to_plumed("q\nPRINT")
