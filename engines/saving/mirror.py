"""`checkpoint.mirror`: a run's checkpoints and logs are copied away in the background, and come back on a new machine.

`owner.json` there names the run and the launch that may write. A live launch rewrites it every few seconds, and reads
it before each upload, so a launch that has been taken for dead writes no more.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from engines.errors import RunFailed, UserError, describe
from engines.files import Written, staging_path
from engines.files.written import LISTS, files_in
from engines.runtime.run_log import log
from engines.runtime.storage import write_text
from engines.saving.checkpoints import CHECKPOINTS, CONFIG, MANIFEST, by_step
from engines.saving.remote import Remote
from engines.saving.run_folder import LOGS
from engines.saving.scoreboard import HISTORY, SCORES

_OWNER, _LOCAL_OWNER = "owner.json", f"{LISTS}/mirror.json"
BEAT_SECONDS = 3.0  # a launch that misses three is taken for dead
PATIENCE_SECONDS = 60.0  # with an outage, once the run has ended


class Mirror:
    """Main process only, while it holds the run folder."""

    def __init__(self, address: str, run_dir: Path) -> None:
        self._remote, self._run_dir = Remote(address, "checkpoint.mirror"), run_dir
        earlier = json.loads(path.read_bytes()) if (path := run_dir / _LOCAL_OWNER).exists() else {}
        self._run, self._earlier_launch, self._launch = earlier.get("run"), earlier.get("launch"), uuid.uuid4().hex
        self._expected: Any = ...  # the owner that this launch may replace, once it has seen one
        self._is_claimed = False
        self._sent: dict[str, Any] = {}  # a folder's or file's name -> what tells its version
        self._best_step: int | None = None
        self._asked = self._done = 0
        self._outage: Exception | None = None
        self._conflict: UserError | None = None
        self._wake, self._closed, self._owning = threading.Event(), threading.Event(), threading.Lock()

    def restore(self) -> bool:
        """Bring the run here, if the mirror is ahead of this disk. Returns whether it was."""
        local = by_step(self._run_dir / CHECKPOINTS)
        try:
            with self._remote.reaching():
                self._require_vacant(may_join=not local)
                names = self._remote.names()
                is_ahead = max(stored := self._remote.checkpoints(names), default=0) > max(local, default=0)
                self._remember()
                if is_ahead:
                    log.info(f"Fetching step {max(stored)} from {self._remote.address}.")
                    self._fetch(names, [name for step, name in stored.items() if step not in local])
                return is_ahead
        except UserError as error:
            if error is self._conflict or not (local and self._run):
                raise
            log.warning(f"{error} Meanwhile the run goes on from this disk.")
            return False

    def _require_vacant(self, may_join: bool) -> None:
        owner = self._remote.read_json(_OWNER)
        if owner is None and self._remote.names():
            self._refuse("holds files that are no run's")
        if owner and owner["run"] != self._run and not may_join:
            self._refuse("belongs to another run")
        if owner and owner["launch"] not in (None, self._earlier_launch):
            time.sleep(3 * BEAT_SECONDS)
            if (later := self._remote.read_json(_OWNER)) != owner and (not later or later["launch"]):
                self._refuse("is being written by another launch")
            owner = later
        self._run, self._expected = owner["run"] if owner else self._run or uuid.uuid4().hex, owner

    def _refuse(self, cause: str) -> None:
        self._conflict = UserError(f"checkpoint.mirror: {self._remote.address} {cause}. Give this run its own address.")
        raise self._conflict

    def require_empty(self) -> None:
        """For a run that starts again."""
        with self._remote.reaching():
            if self._remote.names():
                self._refuse("holds the run that --restart would put aside")

    def _remember(self) -> None:
        write_text(self._run_dir / _LOCAL_OWNER, json.dumps({"run": self._run, "launch": self._launch}))

    def _fetch(self, names: list[str], checkpoints: list[str]) -> None:
        """The newest checkpoint comes last, so that a launch that is killed meanwhile fetches the rest."""
        remote, run_dir = self._remote, self._run_dir
        for folder in (name.removesuffix(f"/{SCORES}") for name in names if name.endswith(f"/{SCORES}")):
            if not (run_dir / folder).exists():
                inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
                remote.fetch_folder(folder, run_dir / folder, inside)
        for name in (name for name in names if name in LOGS or "/events.out." in name):
            if not name.endswith((".log", ".partial")):  # the text log is open, and stays this disk's
                remote.fetch(name, run_dir / name)
        remote.fetch(CONFIG, staging_path(run_dir / CONFIG))
        Written(run_dir, "results").publish(staging_path(run_dir / CONFIG), CONFIG)
        for name in checkpoints:
            remote.fetch_checkpoint(name, run_dir / name)

    def start(self) -> None:
        """Once this launch has passed every check, so that one that is refused takes the mirror from nobody."""
        for work in (self._keep_copying, self._keep_beating):
            threading.Thread(target=work, name="mirror", daemon=True).start()

    def request(self, best_step: int | None) -> None:
        """Have the mirror catch up with the run folder. Returns at once."""
        if self._conflict:
            raise self._conflict
        self._best_step, self._asked = best_step, self._asked + 1
        self._wake.set()

    def wait(self) -> None:
        """Until the mirror has caught up."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._done < self._asked and not self._conflict:
            deadline = deadline if self._outage else time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"The run is saved in {self._run_dir}, but {self._remote.address} lacks its latest state "
                    f"({describe(self._outage or TimeoutError())}). Run the same command again to upload it."
                )
            time.sleep(0.05)
        if self._conflict:
            raise self._conflict

    def close(self) -> None:
        """A run that has failed still gets its last checkpoint across."""
        with suppress(RunFailed, UserError):
            if not self._outage:
                self.wait()
        self._closed.set()
        self._wake.set()
        if self._is_claimed and not (self._outage or self._conflict):
            self._attempt(lambda: self._own(release=True))

    def _attempt(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except Exception as error:  # stores share no narrower class
            if not (self._outage or self._conflict):
                log.warning(
                    f"Cannot write to {self._remote.address} ({describe(error)}). Trying again, while training."
                )
            self._outage = error
            return False
        return True

    def _keep_beating(self) -> None:
        while not (self._conflict or self._closed.is_set()):
            self._attempt(self._own)
            self._closed.wait(BEAT_SECONDS)

    def _keep_copying(self) -> None:
        while self._wake.wait() and not (self._conflict or self._closed.is_set()):
            self._wake.clear()
            asked = self._asked
            if self._attempt(self._copy):
                self._done = asked
            elif not self._closed.wait(BEAT_SECONDS):
                self._wake.set()

    def _own(self, release: bool = False) -> None:
        """Claim the mirror, or show that this launch is alive."""
        with self._owning:
            if self._closed.is_set() and not release:
                raise RunFailed("The launch has ended.")
            if self._expected is ...:
                self._require_vacant(may_join=False)
                self._remember()
            owner = self._remote.read_json(_OWNER)
            if (owner or {}).get("launch") != self._launch and (self._is_claimed or owner != self._expected):
                self._refuse("has been taken over by another launch")
            own = {"run": self._run, "launch": None if release else self._launch, "beat": uuid.uuid4().hex}
            try:
                self._remote.write(_OWNER, json.dumps(own).encode(), only_new=owner is None)
            except FileExistsError:
                self._refuse("is being written by another launch")
            self._is_claimed, self._outage = True, self._outage if self._done < self._asked else None

    def _copy(self) -> None:
        """Evaluations and logs go before the checkpoint that they lead up to, and pruning comes after."""
        self._own()
        run_dir, names = self._run_dir, self._remote.names()
        checkpoints, evaluations = by_step(run_dir / CHECKPOINTS), by_step(run_dir / HISTORY).values()
        for folder in evaluations:
            self._send_folder(folder, files_in(folder), SCORES, names)
        for path in (*(run_dir / name for name in (CONFIG, *LOGS)), *run_dir.glob("logs/*/events.out.*")):
            name = path.relative_to(run_dir).as_posix()
            if path.is_file() and self._sent.get(name) != (version := (path.stat().st_size, path.stat().st_mtime_ns)):
                self._remote.write(name, path.read_bytes())
                self._sent[name] = version
        for step in filter(checkpoints.__contains__, (self._best_step, *reversed(checkpoints))):
            if step is not None and (step in (self._best_step, max(checkpoints)) or not self._wake.is_set()):
                self._send_checkpoint(checkpoints[step], names)
        self._own()
        kept = {folder.relative_to(run_dir).as_posix() for folder in (*checkpoints.values(), *evaluations)}
        kept |= {f"{CHECKPOINTS}/{path.name.partition('.')[0]}" for path in run_dir.glob(f"{CHECKPOINTS}/*.damaged*")}
        if checkpoints and all(
            f"{CHECKPOINTS}/{folder.name}" in self._sent
            for step, folder in checkpoints.items()
            if step in (self._best_step, max(checkpoints))
        ):
            folders = {
                name: "/".join(name.split("/")[:2])
                for name in names
                if name.startswith((f"{CHECKPOINTS}/epoch_", HISTORY))
            }
            self._remote.remove([name for name, folder in folders.items() if folder not in kept])
        self._outage = None

    def _send_checkpoint(self, folder: Path, names: list[str]) -> None:
        if not folder.exists():  # pruned meanwhile, so a newer one has been asked for
            return
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if "frozen" in manifest and (name := f"{CHECKPOINTS}/{manifest['frozen']['file']}") not in (
            *names,
            *self._sent,
        ):
            with (self._run_dir / name).open("rb") as file:
                self._remote.write(name, file)
            self._sent[name] = True
        self._send_folder(folder, list(manifest["files"]), MANIFEST, names)

    def _send_folder(self, folder: Path, files: list[str], marker: str, names: list[str]) -> None:
        """Unless the mirror has it already. It is there when its `marker` is."""
        name, content = (
            folder.relative_to(self._run_dir).as_posix(),
            (folder / marker).read_bytes() if (folder / marker).exists() else None,
        )
        if content is None or self._sent.get(name) == content:
            return
        is_there = f"{name}/{marker}" in names and not any(folder.parent.glob(f"{folder.name}.damaged*"))
        if not (is_there and json.dumps(self._remote.read_json(f"{name}/{marker}")) == json.dumps(json.loads(content))):
            self._remote.remove([each for each in names if each == f"{name}/{marker}"])
            with ExitStack() as stack:
                # A checkpoint's files are all opened first, so that pruning cannot take one away halfway.
                opened = {file: stack.enter_context((folder / file).open("rb")) for file in files if marker == MANIFEST}
                for file in (file for file in files if file != marker):
                    self._remote.write(f"{name}/{file}", opened.get(file) or (folder / file).read_bytes())
                    self._outage = None
            self._own()
            self._remote.write(f"{name}/{marker}", content)
        self._sent[name] = content
