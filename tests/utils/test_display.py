import dataclasses
from html import escape

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.explain.consensus import Consensus
from ops_committor_xai.plotting import style
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.workflows.reports.page import Code, Section, write_page

MARKUP = '<b x="1">$\\frac{$ {{7*7}}'


@dataclasses.dataclass(repr=False)
class Result(DisplayMixin):
    table: pd.DataFrame

    def _get_display_parts(self):
        return [MARKUP, self.table]


def build_markup_table(n_rows):
    index = pd.Index([MARKUP] * n_rows, name=MARKUP)
    return pd.DataFrame({MARKUP: 0.25, "text": MARKUP, "absent": np.nan}, index)


def test_display_escapes_markup_and_truncates_long_tables():
    result = Result(build_markup_table(1000))
    assert "<b " not in result._repr_html_()
    assert escape(MARKUP) in result._repr_html_()
    assert result._repr_html_().count("<tr") < 40
    assert str(result).startswith(MARKUP)
    assert len(str(result).splitlines()) < 40
    assert "nan" not in str(result).lower()


def test_display_omits_array_contents_and_memory_addresses(alanine_campaign):
    frames = ocx.starting_points(alanine_campaign, 100)
    assert "source_path=array(100,)" in repr(frames)
    assert "CVDefinedVolume 'A'" in repr(ocx.alanine_dipeptide())
    for result in (frames, ocx.two_wells(), ocx.BiasCoordinate.distance("r", 0, 1)):
        assert len(repr(result)) < 400
        assert "0x" not in repr(result)


def test_write_report_escapes_markup_in_every_part(tmp_path):
    ranking = pd.DataFrame({"importance": 1.0, "error": 0.1}, [MARKUP])
    section = Section(
        MARKUP, MARKUP, Code(MARKUP), build_markup_table(2), ocx.plot_ranking(ranking)
    )
    texts = dict.fromkeys(["title", "finding", "verdict"], MARKUP)
    path = write_page(tmp_path / "report.html", **texts, sections=[section], notes=[MARKUP])
    page = path.read_text(encoding="utf-8")
    assert "<b " not in page
    assert page.count("{{7*7}}") == 15


def test_add_legend_lists_exactly_the_labeled_artists():
    ax = style.ensure_axes()
    ax.plot([0, 1], label="_open")
    ax.plot([1, 0])
    ax.axvspan(0, 1)
    ax.hist([0, 1], label="closed")
    style.add_legend(ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["_open", "closed"]


@pytest.mark.parametrize("n_sets", [2, 4, 5])
def test_plot_consensus_keeps_long_labels_inside_figure(n_sets):
    names = [f"Cl-Na-H, 0.6 nm, λ=+1, ζ={k}, and then some more words " * 2 for k in range(9)]
    ax = ocx.plot_consensus(Consensus({f"method {k}": tuple(names[k:]) for k in range(n_sets)}))
    figure = plt.gcf()
    figure.canvas.draw()
    bounding_box = ax.get_tightbbox()
    assert figure.bbox.contains(*bounding_box.min) and figure.bbox.contains(*bounding_box.max)
