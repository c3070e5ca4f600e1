import mdtraj as md
import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.systems.planted import villin
from tests.cli.commands import read_page, read_summary, run_command


@pytest.fixture(scope="module")
def directory(tmp_path_factory, walks, moving):
    """Write trajectory files of a Cα chain in which three residues hop among three wells."""
    directory = tmp_path_factory.mktemp("hopping")
    beads = villin().atom_slice(villin().topology.select("name CA"))
    beads.save(str(directory / "beads.pdb"))
    for i, walk in enumerate(walks[:2]):
        xyz = beads.xyz + np.random.default_rng(i).normal(0, 0.02, (4000, 35, 3))
        xyz[:, moving, :2] += 0.3 * walk[:8000:2, None, :2]
        md.Trajectory(xyz, beads.topology).save(str(directory / f"run{i}.xtc"))
    return directory


@pytest.fixture(scope="module")
def input_arguments(directory):
    return [
        directory / "run0.xtc",
        directory / "run1.xtc",
        "--top",
        directory / "beads.pdb",
        "--no-progress",
    ]


@pytest.fixture(scope="module")
def states_directory(directory, input_arguments):
    options = ["--lag", 2, "--n-states", 3, "--residues", "all", "--candidates", 5]
    result = run_command("states", *input_arguments, *options, "--out", directory / "states")
    assert result.exit_code == 0, result.output
    return directory / "states"


def test_states_writes_report_and_high_scoring_candidates(states_directory):
    summary = read_summary(states_directory)
    assert (summary["n_states"], summary["problems"]) == (3, [])
    assert "Chapman–Kolmogorov" in read_page(states_directory)
    candidates = md.load(
        states_directory / "candidates.dcd", top=states_directory / "candidates.pdb"
    )
    assert len(candidates) == summary["n_candidates"] == 15
    assert ocx.load_model(states_directory / "model.ocx").ood_score(candidates).min() > 0.3


def test_classify_assigns_highest_b_factors_to_moving_residues(
    directory, input_arguments, states_directory, moving
):
    options = [
        "--tsdar",
        states_directory / "model.ocx",
        "--region",
        "<hopper>=13-15",
        "--stride",
        4,
    ]
    result = run_command("classify", *input_arguments, *options, "--out", directory / "classes")
    assert result.exit_code == 0, result.output
    lines = (directory / "classes" / "importance.pdb").read_text().splitlines()
    b_factors = [float(line[60:66]) for line in lines if line.startswith("ATOM")]
    assert set(np.argsort(b_factors)[-3:]) == set(moving)
    page = read_page(directory / "classes")
    assert "&lt;hopper&gt; holds" in page
    assert "<hopper>" not in page


def test_classify_ranks_nothing_for_random_labels(directory, input_arguments):
    labels = np.random.default_rng(0).choice(["a", "b"], 1000)
    (directory / "labels.txt").write_text("\n".join(labels))
    options = ["--labels", directory / "labels.txt", "--stride", 8, "--model", "linear"]
    result = run_command("classify", *input_arguments, *options, "--out", directory / "noise")
    assert "not clearly better than chance" in result.output
    assert read_summary(directory / "noise")["ranking"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["states", "--lag", 5000, "--residues", "all"], "lag of 5000 frames is too long"),
        (["classify"], "exactly one of"),
        (
            ["classify", "--distance", 0, 13, "--edge", 9, "--name", "a", "--name", "b"],
            "'b' has none",
        ),
    ],
)
def test_invalid_arguments_are_reported(directory, input_arguments, arguments, message):
    result = run_command(*arguments, *input_arguments, "--out", directory / "failed")
    assert result.exit_code != 0
    assert message in result.output
