"""The manual points only at things that exist."""

import dataclasses
import pkgutil
import re
import typing
from pathlib import Path

import pytest

import engines
from engines.configuration.presets import BUILT_IN_FOLDER, presets_in, read_yaml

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


def code_in(page):
    return re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)


def source_text():
    folders = ("engines", "funcs", "models", "data", "configs", "examples", "benchmarks", "tests/devices")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml")]
    return "\n".join(path.read_text() for path in (*files, ROOT / "launch.sh"))


def has_key(section, key):
    """Whether a dotted key is one of this dataclass's, or lies in one of its mappings."""
    name, _, rest = key.partition(".")
    hint = typing.get_type_hints(section).get(name)
    inner = next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None)
    return hint is not None and (not rest or (has_key(inner, rest) if inner else "dict" in str(hint)))


@pytest.fixture(scope="module")
def known():
    paths = {read_yaml(path).get("task_class") for path in presets_in(BUILT_IN_FOLDER).values()} - {None}
    return source_text(), [engines.import_task_class(path).Settings for path in paths]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_resolves(page, known):
    """Python names, members of the public classes, files, keys, flags, presets and recipes' commands."""
    (source, settings), code, missing = known, " ".join(code_in(page)), []
    for name in re.findall(r"(?<![\w./=-])((?:engines|funcs|models|data)(?:\.\w+)+)(?![\w/])", code):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing += [name] if name.rpartition(".")[2] not in ("json", "csv", "yaml") else []
    for owner, member in re.findall(r"\b([A-Z]\w+)\.(\w+)", code):
        if owner in engines.__all__ and not hasattr(getattr(engines, owner), member):
            missing.append(f"{owner}.{member}")
    files = re.findall(r"(?<![\w./])((?:engines|funcs|models|tests|examples|benchmarks)/[\w/]+\.(?:py|yaml))", code)
    missing += [file for file in files if not (ROOT / file).exists()]
    sections = "task|train|optimizer|schedule|checkpoint|eval|infer|log"
    for key in re.findall(rf"(?<![\w./-])((?:{sections})(?:\.\w+)+)(?![\w(/])", code):
        is_file = key.rpartition(".")[2] in ("json", "csv", "txt", "log", "py", "safetensors", "state")
        own = key.startswith("task.") and any(has_key(each, key.removeprefix("task.")) for each in settings)
        missing += [] if is_file or own or has_key(engines.Config, key) else [key]
    commands = re.findall(r"(?:stepkeel|launch\.sh) [^`\n]*", code)
    missing += [flag for line in commands for flag in re.findall(r" (--\w+)", line) if f'"{flag}"' not in source]
    recipes = "|".join({name.partition("/")[0] for name in presets_in(BUILT_IN_FOLDER)})
    missing += sorted(set(re.findall(rf"`((?:{recipes})/\w+)`", code)) - set(presets_in(BUILT_IN_FOLDER)))
    for recipe, name in re.findall(rf"stepkeel ({recipes}) (\w+)", code):
        missing += [] if name in pkgutil.resolve_name(f"funcs.{recipe}.commands.COMMANDS") else [f"{recipe} {name}"]
    assert [name for name in missing if name != "--help"] == []


def test_the_api_page_lists_exactly_the_public_names():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(name for row in rows for name in re.findall(r"`(\w+)[^`]*`", row)) == sorted(engines.__all__)
    assert all(getattr(engines, name) for name in engines.__all__)


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs/tasks.md"], ids=lambda page: page.name)
def test_the_task_on_the_page_is_the_example_that_the_tests_run(page):
    shown = re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
    assert shown in (ROOT / "examples/moons.py").read_text()
