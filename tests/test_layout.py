"""Imports run one way, and recipes stay out of each other and of the engine's insides."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("engines", "funcs", "models", "data")
RECIPES = {path.name for path in (ROOT / "configs").iterdir() if path.is_dir()}
# Not networks: tensor arithmetic that datasets need as much as models do.
GEOMETRY = {"models.warping", *(f"models.mesh.{name}" for name in ("body", "boxes", "camera", "rotations"))}
SOURCES = [path.relative_to(ROOT) for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_namespace = node.module in ("funcs", "models", "data")
            yield from (f"{node.module}.{alias.name}" if is_namespace else node.module or "" for alias in node.names)


def is_allowed(path, module):
    package, owner = path.parts[:2]
    target, _, rest = module.partition(".")
    recipe = rest.partition(".")[0]
    if package != "engines" and module.startswith(("torch.distributed", "accelerate")):
        return False
    if target not in PACKAGES or package == target == "engines":
        return True
    if recipe in RECIPES and recipe != owner and (owner, recipe) != ("fusion", "image"):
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
        ("models/image/x.py", "engines"),
        ("data/image/x.py", "models.image.classifier"),
        ("funcs/image/x.py", "engines.ranks"),
        ("funcs/shared.py", "funcs.image.task"),
        ("funcs/image/x.py", "torch.distributed"),
    ],
)
def test_the_rule_refuses(path, module):
    assert not is_allowed(Path(path), module)


def test_users_folders_can_merge_with_ours():
    assert not [name for name in ("funcs", "models", "data", "configs") if (ROOT / name / "__init__.py").exists()]
