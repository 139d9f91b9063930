"""The manual points only at things that exist."""

import re
from pathlib import Path

import pytest

from engines.configuration.presets import BUILT_IN_FOLDER, presets_in

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_find_them(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_presets_and_modules_exist(page):
    text = page.read_text()
    links = [link for pair in re.findall(r'\]\(([^)#:]+)[#)]|src="([^"]+)"', text) for link in pair if link]
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert set(re.findall(r"--config (\w+/\w+)(?![\w./])", text)) <= set(presets_in(BUILT_IN_FOLDER))
    modules = re.findall(r"-m ((?:engines|funcs|benchmarks)\.[\w.]*\w)", text)
    assert [module for module in modules if not (ROOT / f"{module.replace('.', '/')}.py").exists()] == []
