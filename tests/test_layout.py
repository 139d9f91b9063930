"""Imports run one way, and recipes stay out of each other and of the engine's insides."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import engines
from engines.moved import NEW_PATHS

ROOT = Path(__file__).parent.parent
BASE = "stepkeel_base"
PACKAGES = ("engines", "funcs", "models", "data", BASE)
RECIPES = {path.name for path in (ROOT / "configs").iterdir() if path.is_dir()}
# Not networks: tensor arithmetic that datasets need as much as models do.
GEOMETRY = {"models.devices", "models.warping"}
GEOMETRY |= {f"models.mesh.{name}" for name in ("body", "boxes", "camera", "keypoints", "rotations")}
# Recipe -> the one that it builds on.
BUILDS_ON = {"segmentation": {"image"}, "fusion": {"image", "segmentation"}}
# Modules of the engine that import nothing of it but each other, for tasks to use.
PLUMBING = {f"engines.{name}" for name in ("errors", "hub", "moved", "renaming")}
ENTRY = {"__init__", "main", "engine", "commands"}
# A row imports only from itself and from later rows. The last is every other top module: the task's contract.
ENGINE_ROWS = ["entry", "train", "report", "use", "saving", "feeding", "configuration", "runtime", "contract"]
SOURCES = [path.relative_to(ROOT) for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]


def imports(source):
    """Modules, whether written as `import a.b`, `from a.b import c` or `from a import b`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                path = ROOT / name.replace(".", "/")
                siblings = {entry.stem for entry in path.parent.glob("*")}  # exact case, on any file system
                yield name if path.name in siblings or name in NEW_PATHS else node.module or ""


def engine_row(name):
    return ENGINE_ROWS.index("entry" if name in ENTRY or not name else name if name in ENGINE_ROWS else "contract")


def is_allowed(path, module):
    package, owner = path.with_suffix("").parts[:2]
    target, _, rest = module.partition(".")
    part = rest.partition(".")[0]
    if package != "engines" and module.startswith(("torch.distributed", "accelerate")):
        return False
    if target not in PACKAGES or target == BASE or (module in PLUMBING and package in ("engines", "funcs")):
        return True
    if package == "engines":
        return target == "engines" and f"engines.{owner}" not in PLUMBING and engine_row(part) >= engine_row(owner)
    if part in RECIPES and part != owner and part not in BUILDS_ON.get(owner, ()):
        return False
    if package == "funcs":
        return target != "engines" or not rest
    return target == package or (package == "data" and module in GEOMETRY)


def test_imports_run_one_way():
    found = [(path, module) for path in SOURCES for module in imports((ROOT / path).read_text())]
    assert len(found) > 100 and [(str(path), module) for path, module in found if not is_allowed(path, module)] == []


@pytest.mark.parametrize(
    ("path", "module"),
    [
        ("engines/x.py", "data.nifti"),
        ("engines/use/x.py", "engines.train.learner"),
        ("engines/task.py", "engines.runtime.ranks"),
        ("engines/runtime/x.py", "engines"),
        ("engines/hub.py", "engines.config"),
        ("stepkeel_base/files.py", "engines.config"),
        ("stepkeel_base/files.py", "engines.errors"),
        ("data/x.py", "engines.errors"),
        ("models/image/x.py", "engines.hub"),
        ("models/image/x.py", "engines"),
        ("data/image/x.py", "models.image.classifier"),
        ("funcs/image/x.py", "engines.runtime.ranks"),
        ("funcs/shared.py", "funcs.image.task"),
        ("funcs/image/x.py", "torch.distributed"),
    ],
)
def test_the_rule_refuses(path, module):
    assert not is_allowed(Path(path), module)


def test_no_recipe_imports_in_a_circle():
    """Imports for types alone and those inside functions count too."""
    sources = [path for path in SOURCES if path.parts[0] in ("funcs", "data")]
    graph = {".".join(path.with_suffix("").parts): set(imports((ROOT / path).read_text())) for path in sources}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a cycle, and names it
    assert order.index("funcs.volume.inference") < order.index("funcs.volume.task")


def test_the_top_of_the_engine_stays_small():
    assert len(list((ROOT / "engines").glob("*.py"))) <= 16
    folders = {path.parent.name for path in (ROOT / "engines").glob("*/__init__.py")}
    assert folders == {"commands", *ENGINE_ROWS[1:-1]}


def test_old_paths_give_the_same_modules():
    for package in PACKAGES[1:]:  # a recipe adds its own old paths when it is imported
        for init in (ROOT / package).glob("*/__init__.py"):
            importlib.import_module(f"{package}.{init.parent.name}")
    for old, new in NEW_PATHS.items():
        assert importlib.import_module(old) is importlib.import_module(new)
        assert importlib.import_module(old).__name__ == importlib.import_module(old).__spec__.name == new
    assert engines.checkpoints is engines.saving.checkpoints


def test_nothing_uses_an_old_path():
    old = re.compile(rf"\b(?:{'|'.join(re.escape(path) for path in NEW_PATHS if path.startswith('engines.'))})\b")
    folders = (*PACKAGES, "benchmarks", "examples", "tests", "docs")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".md")]
    files = [path for path in files if "compatibility" not in path.parts and path != Path(__file__)]
    assert [str(path) for path in files if old.search(path.read_text())] == []
    used = [(path, module) for path in files if path.suffix == ".py" for module in imports(path.read_text())]
    assert [(str(path), module) for path, module in used if module in NEW_PATHS] == []


def test_users_folders_can_merge_with_ours():
    assert not [name for name in ("funcs", "models", "data", "configs") if (ROOT / name / "__init__.py").exists()]
