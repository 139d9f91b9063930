"""What each tracker needs beyond Accelerate's wrapper, above all to show a resumed run as one run."""

import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from queue import Queue
from typing import Any

from accelerate.utils import patch_environment

from engines.errors import describe, warn
from engines.runtime.run_log import log

_PATIENCE_SECONDS = 5


class _Sender(threading.Thread):
    """A server that is slow or away holds up no step."""

    def __init__(self, tracker_name: str) -> None:
        super().__init__(name=f"tracker {tracker_name}", daemon=True)
        self.queue: Queue[Callable[[], object] | None] = Queue()
        self._tracker_name = tracker_name
        self.start()

    def run(self) -> None:
        while send := self.queue.get():
            try:
                send()
            except Exception as error:
                report_loss(self._tracker_name, describe(error))
            self.queue.task_done()

    def finish(self) -> None:
        """Waits for as long as values get through."""
        self.queue.put(None)
        while self.is_alive():
            waiting = self.queue.qsize()
            self.join(_PATIENCE_SECONDS)
            if self.is_alive() and self.queue.qsize() == waiting:
                report_loss(self._tracker_name, "its server does not answer")
                return


def report_loss(tracker_name: str, cause: str) -> None:
    warn(f"{tracker_name} is missing values ({cause}); metrics.jsonl has them all.")


class Service:
    """One of Accelerate's trackers, as it comes: each launch opens a run of its own."""

    _sender: _Sender | None = None

    def options(self, run_id: str | None) -> dict[str, Any]:
        """For the tracker's constructor, to continue `run_id`."""
        return {}

    def start(self, tracker: Any, settings: Mapping[str, Any]) -> str | None:
        """Record the settings, and return the id under which a later launch can continue."""
        tracker.store_init_configuration(settings)
        return None

    def send(self, tracker: Any, step: int, values: Mapping[str, float]) -> None:
        tracker.log(dict(values), step=step)

    def post(self, tracker: Any, step: int, values: Mapping[str, float]) -> None:
        self._sender = self._sender or _Sender(tracker.name)
        self._sender.queue.put(partial(self.send, tracker, step, values))

    def close(self, tracker: Any) -> None:
        if self._sender:
            self._sender.finish()
        self.finish(tracker)

    def finish(self, tracker: Any) -> None:
        tracker.finish()


class _TensorBoard(Service):
    def post(self, tracker: Any, step: int, values: Mapping[str, float]) -> None:
        self.send(tracker, step, values)  # to the run's own disk, whose failure is the run's


class _WeightsAndBiases(Service):
    """Its own step counter drops whatever is not ahead of it, such as an evaluation made again after a crash. So our
    step is sent as a value, and is every chart's axis."""

    def options(self, run_id: str | None) -> dict[str, Any]:
        # Left alone, it uploads the command line, the working folder and the console, with their paths.
        private = {
            "x_disable_meta": True,
            "console": "off",
            "disable_git": True,
            "save_code": False,
            "program": "stepkeel",
        }
        is_resumed = run_id and "WANDB_RUN_ID" not in os.environ
        return {"settings": private} | ({"id": run_id, "resume": "allow"} if is_resumed else {})

    def start(self, tracker: Any, settings: Mapping[str, Any]) -> str | None:
        super().start(tracker, settings)
        tracker.run.define_metric("*", step_metric="step")
        return tracker.run.id

    def send(self, tracker: Any, step: int, values: Mapping[str, float]) -> None:
        tracker.log({**values, "step": step})


class _MLflow(Service):
    def options(self, run_id: str | None) -> dict[str, Any]:
        if run_id and not self._holds(run_id):
            log.warning(f"MLflow's store has no run {run_id} any more, so a new one is opened.")
            run_id = None
        # In place of the program's path, and of what git says of its folder.
        tags = dict.fromkeys(("mlflow.source.name", "mlflow.source.git.repoURL"), "stepkeel")
        return {"run_id": run_id, "tags": json.loads(os.environ.get("MLFLOW_TAGS", "{}")) | tags}

    def start(self, tracker: Any, settings: Mapping[str, Any]) -> str | None:
        """A parameter cannot be rewritten, so a setting that has changed on resume becomes a tag."""
        import mlflow

        run = tracker.active_run
        first, texts = run.data.params, {self._name(key): str(value) for key, value in settings.items()}
        super().start(tracker, {key: text for key, text in texts.items() if key not in first})
        changed = [key for key in texts if key in first and (texts[key] != first[key] or key in run.data.tags)]
        if changed:
            mlflow.set_tags({key: texts[key] for key in changed})
        return run.info.run_id

    def send(self, tracker: Any, step: int, values: Mapping[str, float]) -> None:
        import mlflow

        # A store on disk keeps each name as a path, so it cannot hold `loss/boxes` beside `loss`.
        names = {name: name.replace("/", ".") if name.partition("/")[0] in values else name for name in values}
        metrics = {self._name(names[name]): value for name, value in values.items()}
        mlflow.log_metrics(metrics, step, run_id=tracker.active_run.info.run_id)  # the active run is the main thread's

    def finish(self, tracker: Any) -> None:
        with patch_environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES=0, MLFLOW_HTTP_REQUEST_TIMEOUT=5):  # or four minutes
            tracker.finish()

    @staticmethod
    def _holds(run_id: str) -> bool:
        import mlflow

        try:
            return mlflow.get_run(run_id).info.lifecycle_stage == "active"
        except mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    @staticmethod
    def _name(name: str) -> str:
        """MLflow raises on any other character, as in `mAP@0.5`, and on what does not look like a plain path."""
        return "/".join(part if part.strip(".") else "_" for part in re.sub(r"[^\w./ -]", "_", name).split("/"))


def service_for(name: str) -> Service:
    return {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases, "mlflow": _MLflow}.get(name, Service)()
