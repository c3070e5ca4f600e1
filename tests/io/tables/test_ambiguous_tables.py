"""Tables with two possible readings, and files in forms that are easy to misread."""

import gzip

import mdtraj as md
import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.workflows import file_analysis
from tests.cli.commands import read_summary, run_command
from tests.io.tables.test_read_table import (
    NAMES,
    TABLE,
    assert_matches_table,
    write_and_read_table,
)

LABELS = np.where(TABLE["n_B"] > 1, "B", "A")
SHOTS = TABLE[NAMES].assign(outcome=LABELS)


def read_frame(tmp_path, table, **options):
    return write_and_read_table(tmp_path, table.to_csv(index=False), **options)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
@pytest.mark.parametrize("labels", [["Total"], ["sum:"], ["Mean", "Std"]])
@pytest.mark.parametrize("has_index", [False, True])
def test_read_table_ignores_total_row(tmp_path, suffix, labels, has_index):
    table, path = TABLE.astype(object), tmp_path / f"shots.{suffix}"
    for label in labels:
        table.loc[label] = TABLE.agg({"Total": "sum"}.get(label, label.lower().strip(":")))
        if not has_index:
            table.loc[label, "r"] = label
    if suffix == "xlsx":
        table.to_excel(path, index=has_index)
    else:
        table.to_csv(path, index=has_index, sep="," if suffix == "csv" else "\t")
    data = ocx.read_table(path)
    assert_matches_table(data)
    assert "not used: 32" in " ".join(data.notes)


@pytest.mark.parametrize(("function", "word"), [("sum", "total"), ("mean", "mean")])
def test_read_table_reports_unlabeled_summary_row(tmp_path, function, word):
    table = pd.concat([TABLE, TABLE.agg([function]).round(2)])
    with pytest.raises(ValueError, match=f"line 32 holds the {word}"):
        read_frame(tmp_path, table)


def test_read_table_keeps_last_row_with_recurring_label(tmp_path):
    assert_matches_table(read_frame(tmp_path, TABLE.assign(site=["saddle", "min"] * 15)))


@pytest.mark.parametrize(
    "features",
    [
        {"a": TABLE["size"], "b": TABLE["size"] % 7, "c": TABLE["size"] % 5},
        {"N_A": TABLE["r"].abs(), "N_B": TABLE["phi"].abs()},
    ],
)
def test_read_table_keeps_features_named_like_counts(tmp_path, features):
    data = read_frame(tmp_path, SHOTS.assign(**features))
    assert data.names == [*NAMES, *features]
    np.testing.assert_array_equal(data.counts[:, 1], LABELS == "B")


@pytest.mark.parametrize(
    "columns",
    [
        {"outcome": LABELS[::-1]},
        {"p_B": 0.5, "n_shots": 2},
        {"to_A": TABLE["size"] % 3, "to_B": 1},
        {"N_A": TABLE["size"] % 3, "N_B": 1},
    ],
)
def test_read_table_rejects_two_forms_that_disagree(tmp_path, columns):
    table = TABLE.assign(**columns)
    with pytest.raises(ValueError, match=r"n_A.*ambiguous.*counts="):
        read_frame(tmp_path, table)
    assert_matches_table(read_frame(tmp_path, table, counts=["n_A", "n_B"], features=NAMES))


def test_read_table_accepts_two_forms_that_agree(tmp_path):
    table = TABLE.assign(p_B=(TABLE["n_B"] / 3).round(2), n_shots=3, label=["hot", "cold"] * 15)
    assert_matches_table(read_frame(tmp_path, table))


def test_read_table_takes_no_state_from_failed_shots(tmp_path):
    table = SHOTS.assign(outcome=["Failed"] * 3 + list(LABELS[3:]))
    data = read_frame(tmp_path, table)
    assert (data.state_names, data.n_shots, data.uncommitted.sum()) == (("A", "B"), 27, 3)
    with pytest.raises(ValueError, match=r"'stuck' in line 2.*states="):
        read_frame(tmp_path, table.replace("Failed", "stuck"))


@pytest.mark.parametrize("header", ["r\tphi\tsize\toutcome\n", "# r phi size end\n", ""])
@pytest.mark.parametrize("row", ["about 0.3\t-20.5\t7\tB", "about 0.3\tlow\t7.5\tB"])
def test_read_table_reports_invalid_first_row(tmp_path, header, row):
    text = f"{header}{row}\n" + SHOTS.to_csv(sep="\t", index=False, header=False)
    with pytest.raises(ValueError, match=rf"'about 0.3' in line {1 + bool(header)}"):
        write_and_read_table(tmp_path, text, names=[*NAMES, "outcome"])


def test_read_table_excludes_text_with_units_and_line_breaks(tmp_path):
    table = TABLE.assign(duration=["5 ns", "300 ps"] * 15, remark=['a, "b"\n\n# c', ""] * 15)
    assert_matches_table(read_frame(tmp_path, table))
    with pytest.raises(ValueError, match="'oops' in line 5"):
        read_frame(tmp_path, table.replace(TABLE["phi"][1], "oops"))


def test_read_table_parses_measurements_with_common_unit(tmp_path):
    assert_matches_table(read_frame(tmp_path, TABLE.assign(r=TABLE["r"].map("{} nm".format))))


def test_read_table_parses_localized_text_in_workbook(tmp_path):
    table = TABLE.assign(phi=(TABLE["phi"] * 3000).round(2))
    text = table["phi"].map(lambda x: f"{x:,.2f}".replace(",", " ").replace(".", ","))
    table.assign(phi=text).to_excel(tmp_path / "shots.xlsx", index=False)
    assert_matches_table(ocx.read_table(tmp_path / "shots.xlsx"), table)
    sizes = table["size"].map(lambda size: f"{size:,}".replace(",", "."))
    table.assign(phi=text, size=sizes).to_excel(tmp_path / "shots.xlsx", index=False)
    with pytest.raises(ValueError, match="decimal=','"):
        ocx.read_table(tmp_path / "shots.xlsx")
    assert_matches_table(ocx.read_table(tmp_path / "shots.xlsx", decimal=","), table)


def test_read_table_distinguishes_empty_column_from_tab_alignment(tmp_path):
    table = TABLE.assign(remark="")[["r", "remark", *TABLE.columns[1:]]]
    assert_matches_table(write_and_read_table(tmp_path, table.to_csv(sep="\t", index=False)))
    aligned = TABLE.to_csv(sep="\t", index=False, header=False).replace("\t", "\t\t")
    assert_matches_table(write_and_read_table(tmp_path, " ".join(TABLE) + "\n" + aligned))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_read_table_unpacks_compressed_file(tmp_path, suffix):
    TABLE.to_csv(path := tmp_path / f"shots.csv.{suffix}")
    assert_matches_table(ocx.read_table(path))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        ocx.read_table(path)


def test_read_table_rejects_decompression_bomb(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"0" * 2**20) * 120)
    with pytest.raises(ValueError, match="unpacks to more than"):
        ocx.read_table(tmp_path / "a.csv.gz")


def test_read_table_counts_forward_and_backward_labels_as_pairs(tmp_path):
    table = TABLE[NAMES].assign(forward=LABELS, backward=["A", "B", "failed"] * 10)
    data = read_frame(tmp_path, pd.concat([table, table]))
    np.testing.assert_array_equal(data.uncommitted, [0, 0, 2] * 10)
    np.testing.assert_array_equal(data.counts.sum(axis=1), [4, 4, 2] * 10)
    expected = pd.crosstab(table["forward"], table["backward"])[["A", "B"]]
    np.testing.assert_array_equal(data.pairs.sum(axis=0), 2 * expected)


@pytest.mark.parametrize(("flag", "expected"), [("--pairs", 30), ("--no-pairs", 0)])
def test_analyze_command_declares_pairs(tmp_path, monkeypatch, flag, expected):
    def report_pairs(sources, *_, **__):
        raise ValueError(f"{sources[0].read_committor_data().pairs.sum():.0f} pairs")

    monkeypatch.setattr(file_analysis, "analyze", report_pairs)
    TABLE.assign(n_A=1, n_B=1).to_csv(tmp_path / "shots.csv")
    result = run_command("analyze", tmp_path / "shots.csv", flag, "--out", tmp_path / "out")
    assert result.output == f"Error: {expected} pairs\n"


def test_read_colvar_excludes_bias_components(tmp_path):
    biases = "opes.bias opes.rct opes.zed opes.neff opes.nker ext.d_bias s.d_cntr d_work s.d_kappa"
    names, rng = [f"d{i}" for i in range(2500)], np.random.default_rng(0)
    values, path = rng.random((3, 2510)), tmp_path / "COLVAR.gz"
    np.savetxt(path, values, header=f"! FIELDS time {' '.join(names)} {biases}", comments="#")
    frames = md.Trajectory(rng.random((3, 1, 3)), None)
    cv = ocx.read_colvar(path, frames)
    assert cv.names == names
    np.testing.assert_allclose(cv.compute(frames), values[:, 1:2501], rtol=1e-6)


@pytest.mark.parametrize("name", ["features.npy", "COLVAR"])
def test_states_and_classify_read_feature_files(tmp_path, name):
    rng, labels = np.random.default_rng(0), np.arange(600) // 50 % 2
    x, path = rng.normal(size=(600, 2)) + [8, 0] * labels[:, None], tmp_path / name
    if name == "COLVAR":
        header = "! FIELDS time x0 x1 opes.neff"
        np.savetxt(
            path, np.c_[np.arange(600) / 2, x, np.arange(600) ** 0.5], header=header, comments="#"
        )
    else:
        np.save(path, x)
    data = ocx.read_trajectories(path, stride=2, progress=False)
    assert data.names == ["x0", "x1"]
    np.testing.assert_allclose(data.x, x[::2])
    np.savetxt(tmp_path / "labels.txt", labels, "%d")
    arguments = (
        ["states", "--lag", 1, "--n-states", 2]
        if name == "COLVAR"
        else ["classify", "--labels", tmp_path / "labels.txt", "--model", "linear"]
    )
    result = run_command(*arguments, path, "--out", tmp_path / "out", "--no-progress")
    assert result.exit_code == 0, result.output
    assert "most by x0" in read_summary(tmp_path / "out")["finding"]
