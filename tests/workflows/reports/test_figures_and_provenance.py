import json
import re
from importlib import metadata

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.plotting.figure_data import tabulate_figure
from ops_committor_xai.utils.commands import Invocation, set_invocation
from ops_committor_xai.workflows.reports.report import Report


def create_report(names=("=1+1", "1-2", "φ $x$")):
    ranking = pd.DataFrame({"importance": [3.0, 2.0, 1.0], "error": [0.5, 0.25, 0.125]}, names)
    report = Report("title", None, "finding", "verdict")
    report.add_section("../Ranking", ocx.plot_ranking(ranking), method="Ranked [@shap].")
    return report


def test_report_write_saves_figure_as_pdf_and_csv_with_names_as_text(tmp_path):
    create_report().write(tmp_path)
    pdf = (tmp_path / "figure_01_ranking.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert not re.search(rb"/Subtype /(Image|Type3)", pdf)
    table = pd.read_csv(tmp_path / "figure_01_ranking.csv")
    assert list(table["y_name"]) == ["'=1+1", "'1-2", "φ $x$"]
    assert list(table["x"]) == [3, 2, 1]
    assert list(table["x_high"]) == [3.5, 2.25, 1.125]


def test_report_write_removes_figures_of_previous_report(tmp_path):
    create_report().write(tmp_path)
    Report("title", None, "finding", "verdict").write(tmp_path)
    assert not list(tmp_path.glob("figure_*"))


def test_report_write_records_provenance_and_cites_only_used_methods(tmp_path):
    (source := tmp_path / "input.csv").write_text("12345")
    engine, report = ocx.alanine_dipeptide().engine, create_report()
    report.inputs, report.dynamics = [source], Dynamics.from_engine(engine)
    with set_invocation(Invocation(["analyze", "a b.nc"])):
        page = report.write(tmp_path).read_text()
    provenance = json.loads((tmp_path / "summary.json").read_text())["provenance"]
    assert provenance["command_line"] == "committor-xai analyze 'a b.nc'"
    assert [(item["file"], item["bytes"]) for item in provenance["inputs"]] == [(str(source), 5)]
    assert provenance["versions"]["numpy"] == metadata.version("numpy")
    dynamics = provenance["dynamics"]
    assert dynamics["particles"] == 22
    assert dynamics["time step (ps)"] == pytest.approx(engine.integrator.getStepSize()._value)
    assert "NonbondedForce" in dynamics["forces"]
    assert f"OpenMM [1] ({dynamics['integrator']})" in page
    assert "Ranked [2]." in page
    assert re.findall(r"<p>\[(\d)\] [A-Z. -]+ (\w+)", page) == [
        ("1", "Eastman"),
        ("2", "Lundberg"),
        ("3", "Swenson"),
    ]


def test_tabulate_figure_returns_plotted_values():
    figure, ax = plt.subplots()
    ax.errorbar([1, 2, 3], [4, 5, 6], [0.5, np.nan, 1], label="measured")
    ax.legend(ax.plot([7], [8], color="red"), ["unlabeled"])
    ax.axhline(9, label="limit")
    figure.colorbar(ax.scatter([10], [11], c=[12], label="colored"))
    ax.pcolormesh([0, 2, 4], [0, 2], [[13, 14]], label="mesh")
    ax.imshow([[15], [16]], label="image")
    ax.hist([0.5, 0.5], [0, 1], histtype="step", label="histogram")
    ax.contour([0, 2], [0, 1], [[0, 4], [0, 4]], [1]).set_label("contour")
    ax.fill_between([0, 1, 2], [1, np.nan, 1], 2)
    table = tabulate_figure(figure).set_index("series")
    np.testing.assert_array_equal(table.loc["measured", "y_low"], [3.5, np.nan, 5])
    assert table.loc["unlabeled", ["x", "y"]].tolist() == [7, 8]
    np.testing.assert_array_equal(table.loc["limit", ["x", "y"]].tolist(), [np.nan, 9])
    assert table.loc["histogram", "y"].tolist() == [0, 2, 2, 0]
    assert table.loc["contour", "x"].tolist() == [0.5, 0.5]
    columns = ["x", "y", "value"]
    assert table.loc["colored", columns].tolist() == [10, 11, 12]
    assert table.loc["mesh", columns].to_numpy().tolist() == [[1, 1, 13], [3, 1, 14]]
    assert table.loc["image", columns].to_numpy().tolist() == [[0, 0, 15], [0, 1, 16]]
