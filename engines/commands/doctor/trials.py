"""Running trials in fresh processes, any of which may crash or hang."""

import json
import multiprocessing
import os
import pkgutil
import socket
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.commands.doctor.machine import hardware
from engines.errors import describe
from engines.files import staged
from engines.runtime.signals import exit_with_parent

HARDWARE = "hardware"  # the one trial that does not train
_EVIDENCE_LINES = 12


@dataclass(frozen=True)
class Trial:
    name: str
    overrides: tuple[str, ...] = ()
    run: str | None = None  # the folder; unset: its own
    dies_at: int | None = None
    alone: bool = False  # each rank trains by itself


@dataclass
class Outcome:
    results: list[dict[str, Any]] = field(default_factory=list)  # of each rank
    failure: str | None = None
    evidence: str = ""


@dataclass
class Lab:
    folder: Path
    timeout: float
    probe: str = "engines.commands.doctor.probe:Probe"
    start_method: str = "spawn"  # GPU drivers do not survive a fork

    def run(self, trials: Sequence[Trial], ranks: int = 1, on_cpu: bool = False) -> dict[str, Outcome]:
        """Trials share processes, since importing torch takes longer than they do. After a failure, new ones go on."""
        outcomes: dict[str, Outcome] = {}
        while pending := [trial for trial in trials if trial.name not in outcomes]:
            context: Any = multiprocessing.get_context(self.start_method)
            processes = [
                context.Process(target=self._work, args=(pending, rank, environment))
                for rank, environment in enumerate(_environments(ranks, on_cpu))
            ]
            try:
                for process in processes:
                    process.start()
                for trial in pending:
                    outcomes[trial.name] = self._await(trial, processes)
                    if outcomes[trial.name].failure:
                        break
            finally:
                for process in filter(lambda process: process.pid, processes):
                    process.kill()
                    process.join()
        return outcomes

    def _file(self, trial: Trial, rank: int, suffix: str) -> Path:
        return self.folder / f"{trial.name}.{rank}{suffix}"

    def _await(self, trial: Trial, processes: Sequence[Any]) -> Outcome:
        deadline, ranks = time.monotonic() + self.timeout, range(len(processes))
        while True:
            codes = [process.exitcode for process in processes]  # first, or a result written meanwhile would be missed
            files = [self._file(trial, rank, ".json") for rank in ranks]
            results: list[dict[str, Any]] = [json.loads(file.read_bytes()) if file.exists() else {} for file in files]
            for rank, result in enumerate(results):
                if "error" in result:
                    return self._failed(trial, rank, result["error"])
                if not result and codes[rank] is not None:
                    return self._failed(trial, rank, f"the process ended with code {codes[rank]}")
            if all(results):
                return Outcome(results)
            if time.monotonic() > deadline:
                return self._failed(trial, results.index({}), f"no answer in {self.timeout:g} s")
            time.sleep(0.05)

    def _failed(self, trial: Trial, rank: int, failure: str) -> Outcome:
        log = self._file(trial, rank, ".log")
        lines = log.read_text("utf-8", "replace").strip().splitlines() if log.exists() else []
        return Outcome(failure=failure.partition("\n")[0], evidence="\n".join(lines[-_EVIDENCE_LINES:]))

    def _work(self, trials: Sequence[Trial], rank: int, environment: Mapping[str, str]) -> None:
        exit_with_parent()
        os.environ.update(environment)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read once, before the deterministic trials
        multiprocessing.set_start_method(None, force=True)  # for loader workers: the platform's, as in a real run
        for trial in trials:
            with self._file(trial, rank, ".log").open("wb") as log:
                for stream in (1, 2):  # drivers write there too
                    os.dup2(log.fileno(), stream)
            try:
                result = hardware() if trial.name == HARDWARE else self._train(trial, rank)
            except Exception as error:
                traceback.print_exc()
                result = {"error": describe(error)}
            with staged(self._file(trial, rank, ".json")) as unfinished:
                unfinished.write_text(json.dumps(result))
            if "error" in result:
                break
        time.sleep(self.timeout)  # to be killed: leaving first would cut off a rank that is still at work

    def _train(self, trial: Trial, rank: int) -> dict[str, Any]:
        probe = pkgutil.resolve_name(self.probe)()
        probe.dies_at = trial.dies_at
        run = f"{trial.name}_{rank}" if trial.alone else trial.run or trial.name
        return probe.measure(self.folder / run, trial.overrides, trial.alone)


def _environments(ranks: int, on_cpu: bool) -> list[dict[str, str]]:
    common = {"ACCELERATE_USE_CPU": "true"} if on_cpu else {}
    if ranks == 1:
        return [common]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
