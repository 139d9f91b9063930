"""torchmetrics objects that an eval func updates in `score` and computes in `summarise`.

Their own synchronisation would wait for ever, since only the main rank summarises. So each starts an evaluation empty,
the engine joins the ranks' states, and afterwards each is as it was.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from engines.errors import UserError
from engines.runtime.batches import map_leaves
from engines.runtime.private_apis import metric_parts, set_metric_state

_DEEPEST = 3
# A metric's name -> its number of updates, and each state: a tensor, or for a list its items by batch number.
States = dict[str, tuple[int, dict[str, Any]]]


class MetricObjects:
    """Those that `owners` hold, in attributes, containers or submodules."""

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._owners, self._kind = owners, getattr(sys.modules.get("torchmetrics.metric"), "Metric", None)
        self._metrics: dict[str, Any] = {}
        self._before: dict[str, tuple[int, dict[str, Any]]] = {}
        self._items: dict[str, dict[str, dict[int, list[Any]]]] = {}

    def __enter__(self) -> "MetricObjects":
        self._look()
        for name, metric in self._metrics.items():
            updates, defaults, _ = metric_parts(metric)
            self._before[name] = updates, {key: getattr(metric, key) for key in defaults}
            empty: dict[str, Any] = {
                key: each.to(metric.device, copy=True) if isinstance(each, Tensor) else []
                for key, each in defaults.items()
            }
            set_metric_state(metric, 0, empty)
        return self

    def __exit__(self, *exception: object) -> None:
        self._put_back(list(self._before))

    def _put_back(self, names: Sequence[str]) -> None:
        for name in names:
            set_metric_state(self._metrics[name], *self._before.pop(name))

    def _look(self) -> None:
        known = set(map(id, self._metrics.values()))
        for name, metric in self._found("", self._owners, 0) if self._kind else ():
            if id(metric) not in known:
                known.add(id(metric))
                self._metrics[name] = metric

    def _found(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, nn.Module):
            yield from (pair for pair in value.named_modules(prefix=name) if isinstance(pair[1], self._kind))  # type: ignore[arg-type]
        elif depth < _DEEPEST and isinstance(value, dict | list | tuple) and (depth < 2 or len(value) < 1000):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                yield from self._found(f"{name}.{key}", item, depth + 1)

    def end_batch(self, number: int) -> None:
        """Takes what the batch has added to lists, which go back in the set's order."""
        if not self._items:  # one may be made when it is first needed
            self._look()
        states = {
            name: {key: getattr(each, key) for key in metric_parts(each)[1]} for name, each in self._metrics.items()
        }
        for name, state in states.items():
            for key, value in state.items():
                if isinstance(value, list):
                    self._items.setdefault(name, {}).setdefault(key, {})[number] = _moved(value, "cpu")
                    setattr(self._metrics[name], key, [])
        self._items.setdefault("", {})

    def states(self) -> States:
        found: States = {}
        for name, metric in self._metrics.items():
            updates, defaults, _ = metric_parts(metric)
            if updates:
                found[name] = (
                    updates,
                    {key: _moved(getattr(metric, key), "cpu") for key in defaults} | self._items.get(name, {}),
                )
        return found

    @contextmanager
    def joined(self, everyone: Sequence[States]) -> Iterator[None]:
        """On the main rank: in the block, each metric that was updated holds the whole set."""
        self._put_back([name for name in self._before if not any(name in states for states in everyone)])
        for name, metric in self._metrics.items():
            if parts := [states[name] for states in everyone if name in states]:
                reductions = metric_parts(metric)[2]
                whole = {key: _joined([state[key] for _, state in parts], reduce) for key, reduce in reductions.items()}
                set_metric_state(metric, sum(updates for updates, _ in parts), _moved(whole, metric.device))
        if not self._kind or len(everyone) == 1:
            yield
            return
        whole_ones, start = set(map(id, self._metrics.values())), self._kind.__init__

        def note(metric: Any, *arguments: Any, **keywords: Any) -> None:
            whole_ones.add(id(metric))  # made in summarise, from the whole set's totals
            start(metric, *arguments, **keywords)

        def sync(metric: Any, *_: Any, **__: Any) -> None:
            if id(metric) not in whole_ones:
                raise UserError(
                    f"summarise computes a {type(metric).__name__} that has seen only one rank's samples. Keep it as "
                    "an attribute of the EvalFunc, where the engine finds it."
                )

        with mock.patch.multiple(self._kind, __init__=note, sync=sync):
            yield


def _joined(parts: Sequence[Any], reduce: Any) -> Any:
    if isinstance(parts[0], dict):
        by_batch = {number: items for part in parts for number, items in part.items()}
        return [item for number in sorted(by_batch) for item in by_batch[number]]
    if len(parts) == 1:
        return parts[0]
    return reduce(torch.stack(list(parts))) if reduce else torch.stack(list(parts))  # as torchmetrics joins them


def _moved(value: Any, device: Any) -> Any:
    return map_leaves(value, lambda leaf: leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf)
