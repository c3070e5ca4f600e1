"""Progress output in a log file, a terminal and a notebook."""

import io
import re

import nbformat
import pytest
from nbclient import NotebookClient

from ops_committor_xai.utils.progress import create_progress_bar, log_info


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def simulate_seconds(monkeypatch):
    """Return a generator function whose items each advance tqdm's clock by one second."""
    clock = {"seconds": 0.0}
    monkeypatch.setattr("tqdm.std.time", lambda: clock["seconds"])

    def iter_seconds(count):
        for index in range(count):
            clock["seconds"] += 1
            yield index

    return iter_seconds


def test_log_progress_prints_plain_lines_at_growing_intervals(simulate_seconds, capsys):
    for _ in create_progress_bar(simulate_seconds(1000), label="Shooting", show=True, total=1000):
        pass
    lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert all(line.isascii() and line.isprintable() for line in lines)
    counts = [int(re.match(r"Shooting: +\d+% (\d+)/1000 ", line)[1]) for line in lines]
    assert counts == [10, 20, 40, 80, 160, 320, 620, 920]


def test_log_progress_stays_plain_with_nested_bars_and_messages(simulate_seconds, capsys):
    with create_progress_bar(label="Outer", show=True, unit=" shots") as bar:
        for _ in create_progress_bar(simulate_seconds(12), label="Inner", show=True):
            bar.update()
        log_info("Finished.", show=True)
    lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert all(line.isprintable() for line in lines)
    assert [line.split(" [")[0] for line in lines] == [
        "Outer: 10 shots",
        "Inner: 10it",
        "Finished.",
    ]


@pytest.mark.parametrize(("seconds", "show"), [(9, True), (100, False)])
def test_log_progress_is_silent_if_short_or_disabled(simulate_seconds, capsys, seconds, show):
    items = create_progress_bar(simulate_seconds(seconds), label="Shooting", show=show)
    assert list(items) == list(range(seconds))
    assert capsys.readouterr().err == ""


def test_terminal_progress_redraws_one_line(simulate_seconds, monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    list(create_progress_bar(simulate_seconds(5), label="Shooting", show=True, total=5))
    assert "\rShooting:  60%" in terminal.getvalue()
    assert "\n" not in terminal.getvalue()


def test_notebook_without_ipywidgets_shows_text_bar_without_warning(pytestconfig):
    source = """
import sys, time
sys.modules["ipywidgets"] = None
import ops_committor_xai as ocx
ocx.Features
from ops_committor_xai.utils.progress import create_progress_bar
for _ in create_progress_bar(range(3), label="Shooting", show=True):
    time.sleep(0.6)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    resources = {"metadata": {"path": str(pytestconfig.rootpath)}}
    NotebookClient(notebook, resources=resources).execute()
    text = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert "\rShooting:" in text
    assert "TqdmWarning" not in text
