"""Training, using, validating and explaining committor models."""

from dataclasses import replace
from functools import partial

import mdtraj as md
import numpy as np
from openpathsampling.engines.openmm.tools import trajectory_from_mdtraj
from scipy.special import expit

import ops_committor_xai as ocx
from benchmarks.scale.cases import register_case
from ops_committor_xai.cli.main import main
from ops_committor_xai.models.committor.presets import MAGNESIUM, REVIEW
from ops_committor_xai.systems.alanine import alanine_dipeptide

ROWS, COLUMNS = 2000, 60


def draw_shots(x, q, rng, **data_options):
    n_b = rng.binomial(4, expit(2 * q))
    counts = np.column_stack([4 - n_b, n_b])
    return ocx.CommittorData(x, counts, blocks=np.arange(len(x)) // 10, **data_options)


def make_correlated_data(rows=ROWS, columns=COLUMNS):
    """Make inputs with half of their variance in common, four of which define a curved q."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 8)) @ rng.normal(size=(8, columns)) / 4
    x += rng.normal(size=x.shape) / 2**0.5
    return draw_shots(x, x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] / 2, rng)


def make_redundant_data(rows=ROWS, columns=COLUMNS):
    """Make inputs like symmetry functions: overlapping Gaussians of 30 mixed latent variables."""
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(rows, 30))
    mixed = hidden @ (rng.normal(size=(30, 24)) / 30**0.5)
    centers, widths = rng.uniform(-2, 2, columns), rng.uniform(1, 3, columns)
    x = np.exp(-(((mixed[:, np.arange(columns) % 24] - centers) / widths) ** 2))
    return draw_shots(x, hidden[:, :3].sum(axis=1) + np.tanh(2 * mixed[:, 0]), rng)


def make_trainer(preset="default"):
    return ocx.CommittorTrainer(preset=preset, progress=False)


def build_alanine_model(n_frames):
    """Return frames with Gaussian noise, and a model of their dihedrals."""
    system, rng = alanine_dipeptide(), np.random.default_rng(0)
    xyz = system.snapshot.xyz + rng.normal(0, 0.015, (n_frames + ROWS, *system.snapshot.xyz.shape))
    frames = md.Trajectory(xyz, system.topology.mdtraj)
    features = ocx.Features([ocx.DihedralsCV("dihedrals", system.topology)])
    x = features.compute(frames[:ROWS])
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    data = draw_shots(x, z[:, 20] + np.sin(2 * z[:, 50]), rng, features=features)
    return frames[ROWS:], make_trainer().fit(data)


def register_row_and_column_cases(label, prepare, make_data=make_correlated_data, columns=130):
    """Register `prepare(data)`, which returns the workload, for scaling in rows and in columns."""
    register_case(f"{label}, {COLUMNS} columns", ROWS, "rows", 400)(
        lambda n: prepare(make_data(rows=n))
    )
    register_case(f"{label}, {ROWS:,} rows", columns, "columns")(
        lambda n: prepare(make_data(columns=n))
    )


def make_fit_case(preset):
    return lambda data: partial(make_trainer(preset).fit, data)


def make_explainer_case(method, preset="default"):
    def prepare(data):
        explainer = ocx.Explainer(make_trainer(preset).fit(data), data, progress=False)
        return getattr(explainer, method)

    return prepare


def prepare_analyze_command(data):
    data.to_frame().to_csv("shots.csv", index=False)
    return partial(
        main, ["analyze", "shots.csv", "--out", "out", "--no-progress"], standalone_mode=False
    )


SHORT_REVIEW, SHORT_MAGNESIUM = (replace(preset, epochs=10) for preset in (REVIEW, MAGNESIUM))

register_row_and_column_cases("fit, default", make_fit_case("default"))
register_row_and_column_cases(
    "fit, default, redundant inputs", make_fit_case("default"), make_redundant_data
)
register_row_and_column_cases("fit, linear", make_fit_case("linear"))
register_row_and_column_cases("fit, ten epochs of review", make_fit_case(SHORT_REVIEW))
register_row_and_column_cases("fit, ten epochs of magnesium", make_fit_case(SHORT_MAGNESIUM))
register_row_and_column_cases(
    "learning_curve", lambda data: partial(ocx.learning_curve, data, make_trainer())
)
for name in ("ranking", "by_region", "consensus", "relevance", "combined_relevance"):
    register_row_and_column_cases(f"Explainer.{name}", make_explainer_case(name))
for name in ("reliability", "faithfulness", "distill"):
    register_row_and_column_cases(f"Explainer.{name}", make_explainer_case(name))
register_row_and_column_cases(
    "Explainer.relevance of review", make_explainer_case("relevance", SHORT_REVIEW)
)
register_row_and_column_cases("committor-xai analyze, table", prepare_analyze_command)


def prepare_attribution(method, rows=100, columns=COLUMNS):
    data = make_correlated_data(max(rows, ROWS), columns)
    explainer = ocx.Explainer(make_trainer().fit(data[:ROWS]), progress=False)
    return partial(getattr(explainer, method), data.x[:rows])


for name in ("shap", "lime", "lrp", "saliency"):
    register_case(f"Explainer.{name}, {COLUMNS} columns", 500, "rows")(
        partial(prepare_attribution, name)
    )
    register_case(f"Explainer.{name}, 100 rows", 130, "columns")(
        partial(prepare_attribution, name, 100)
    )


def prepare_prediction(method, rows):
    data = make_correlated_data(rows + ROWS)
    return partial(getattr(make_trainer().fit(data[:ROWS]), method), data.x[ROWS:])


for name in ("committor", "predict"):
    register_case(f"model.{name}, array of {COLUMNS} columns", 100_000, "rows")(
        partial(prepare_prediction, name)
    )


@register_case("model.to_cv, MDTraj trajectory", 20_000, "frames")
def prepare_cv_on_mdtraj(n_frames):
    frames, model = build_alanine_model(n_frames)
    return partial(model.to_cv("q").compute, frames)


@register_case("model.to_cv, OPS trajectory", 1000, "frames")
def prepare_cv_on_trajectory(n_frames):
    frames, model = build_alanine_model(n_frames)
    return partial(model.to_cv("q"), trajectory_from_mdtraj(frames))


@register_case("model.to_cv, one snapshot at a time", 1000, "frames")
def prepare_cv_on_snapshots(n_frames):
    frames, model = build_alanine_model(n_frames)
    cv, snapshots = model.to_cv("q"), list(trajectory_from_mdtraj(frames))
    return lambda: [cv(snapshot) for snapshot in snapshots]


@register_case("transition_states", 20_000, "frames")
def prepare_transition_states(n_frames):
    frames, model = build_alanine_model(n_frames)
    return partial(ocx.transition_states, model, frames)


@register_case("model.save and load_model", 130, "columns")
def prepare_save_and_load(columns):
    model = make_trainer().fit(make_correlated_data(columns=columns))
    return lambda: (model.save("model.ocx"), ocx.load_model("model.ocx"))


@register_case("validate, a model and two columns", ROWS, "rows")
def prepare_validate(rows):
    data = make_correlated_data(rows)
    return partial(ocx.validate, data, [make_trainer().fit(data), "x0", "x1"], progress=False)


@register_case("CommittorTuner, three trials of magnesium", 300, "rows", 100)
def prepare_tuner(rows):
    tuner = ocx.CommittorTuner(search="magnesium", widest=64, progress=False)
    return partial(tuner.run, make_correlated_data(rows), n_trials=3)
