"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from engines.saving.upgrade import Stored

RENAMED_KEYS = {"infer": "inference"}
FORMER_DEFAULTS = {"inference.use_exif": False}
# What the presets' unpinned names stood for, so that the command that began a run still resumes it.
_PINNED = {
    "facebook/dinov2-small": "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
}


def upgrade(stored: Stored) -> None:
    task = stored.config.get("task") or {}
    if task.get("pretrained") in _PINNED and "task.pretrained" not in stored.config["record"]["overridden"]:
        task["pretrained"] = _PINNED[task["pretrained"]]
    if stored.config["task_class"] == "funcs.mesh.lifter.task.LifterTask":
        # The digest was of retargeted angles, whose last bit differs between processors.
        for stream in stored.manifest.get("data", {}).values():
            stream.pop("digest", None)
