import os

import pytest

from engines import UserError
from engines.files import staged, walk


def test_a_walk_is_sorted_follows_links_once_and_leaves_out_strays(tmp_path):
    for name in ("b/2.txt", "b/1.txt", "a.txt", ".hidden/x.txt", "__MACOSX/x.txt", "b/._1.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for link, target in {"b/up": tmp_path, "c": tmp_path / "b", "dead": tmp_path / "gone", "loop": "loop"}.items():
        (tmp_path / link).symlink_to(target)
    found = [path.relative_to(tmp_path).as_posix() for path in walk(tmp_path)]
    assert found == ["a.txt", "b/1.txt", "b/2.txt", "c/1.txt", "c/2.txt", "dead", "loop"]
    with pytest.raises(UserError, match="gone cannot be listed"):
        list(walk(tmp_path / "gone"))


@pytest.mark.parametrize("name", ["scan.nii.gz", "x" * 248 + ".nii.gz"])
def test_a_staged_file_replaces_its_target_whole_or_not_at_all(tmp_path, name):
    target = tmp_path / name
    target.write_text("old")
    with pytest.raises(OSError, match="full"), staged(target) as path:
        path.write_text("half")
        raise OSError("full")
    assert target.read_text() == "old"
    with staged(target) as path:
        assert path.name.endswith(".nii.gz")
        path.write_text("new")
    assert target.read_text() == "new" and os.listdir(tmp_path) == [name]  # noqa: PTH208


@pytest.mark.parametrize(("first_wins", "kept"), [(False, "second"), (True, "first")])
def test_a_staged_folder(tmp_path, first_wins, kept):
    for name in ("first", "second"):
        with staged(tmp_path / "cache", first_wins=first_wins) as path:
            path.mkdir()
            (path / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cache", kept]
