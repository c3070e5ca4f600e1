"""The manual's code runs, and the targets of its links exist."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [*filter(extract_python_blocks, PAGES)], ids=lambda page: page.name
)
def test_python_blocks_run(page, alanine_campaign, tmp_path, monkeypatch):
    shutil.copy(alanine_campaign, tmp_path / "tps.nc")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block_number, block in enumerate(extract_python_blocks(page), start=1):
        exec(compile(block, f"{page.name}, block {block_number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
