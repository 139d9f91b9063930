"""Imports run one way, and recipes stay out of each other and of the engine's insides."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("engines", "funcs", "models", "data")
RECIPES = {path.name for path in (ROOT / "configs").iterdir() if path.is_dir()}
# Not networks: tensor arithmetic that datasets need as much as models do.
GEOMETRY = {"models.devices", "models.warping"}
GEOMETRY |= {f"models.mesh.{name}" for name in ("body", "boxes", "camera", "keypoints", "rotations")}
# Recipe -> the one that it builds on.
BUILDS_ON = {"segmentation": {"image"}, "fusion": {"image", "segmentation"}}
# Modules of the engine that import nothing of it but each other, for tasks to use.
PLUMBING = {f"engines.{name}" for name in ("errors", "files", "hub")}
ENTRY = {"__init__", "main", "engine", "commands"}
# A row imports only from itself and from later rows. The last is every other top module: the task's contract.
ENGINE_ROWS = "entry train report evaluate infer saving feeding configuration runtime contract".split()  # noqa: SIM905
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
                yield name if path.name in siblings else node.module or ""


def engine_row(name):
    return ENGINE_ROWS.index("entry" if name in ENTRY or not name else name if name in ENGINE_ROWS else "contract")


def is_allowed(path, module):
    package, owner = path.with_suffix("").parts[:2]
    target, _, rest = module.partition(".")
    part = rest.partition(".")[0]
    if package != "engines" and module.startswith(("torch.distributed", "accelerate")):
        return False
    module = "engines.files" if part == "files" and package == "engines" else module
    if target not in PACKAGES or (module in PLUMBING and (module != "engines.hub" or package in ("engines", "funcs"))):
        return True
    if package == "engines":
        return target == "engines" and f"engines.{owner}" not in PLUMBING and engine_row(part) >= engine_row(owner)
    if part in RECIPES and part != owner and part not in BUILDS_ON.get(owner, ()):
        return False
    if package == "funcs":
        return (
            target != "engines"
            or rest in ("", "config")
            or (path.name == "upgrade.py" and module == "engines.saving.upgrade")
        )
    return target == package or (package == "data" and module in GEOMETRY)


def test_imports_run_one_way():
    found = [(path, module) for path in SOURCES for module in imports((ROOT / path).read_text())]
    assert len(found) > 100 and [(str(path), module) for path, module in found if not is_allowed(path, module)] == []


@pytest.mark.parametrize(
    ("path", "module"),
    [
        ("engines/x.py", "data.formats.text"),
        ("engines/infer/x.py", "engines.train.prepared"),
        ("engines/task.py", "engines.runtime.ranks"),
        ("engines/runtime/x.py", "engines"),
        ("engines/hub.py", "engines.config"),
        ("engines/files.py", "engines.config"),
        ("data/x.py", "engines.config"),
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


def test_what_readers_import_of_the_engine_loads_no_torch():
    program = "import sys, engines.errors, engines.files; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_users_folders_can_merge_with_ours():
    assert not [name for name in ("funcs", "models", "data", "configs") if (ROOT / name / "__init__.py").exists()]
