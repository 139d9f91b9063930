"""Training mode. `from_pretrained` leaves a model in eval mode unasked, which must not switch its dropout off."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from engines.saving.hugging_face import transformers_parts

_NORMS = nn.modules.batchnorm._NormBase


@contextmanager
def noting_frozen_norms() -> Iterator[set[nn.Module]]:
    """Collects the norm layers on which the block calls `eval()`. In a pretrained part that changes nothing to see."""
    frozen: set[nn.Module] = set()

    def freeze(norm: Any) -> Any:
        frozen.add(norm)
        return norm.train(False)

    _NORMS.eval = freeze  # type: ignore[method-assign, assignment]
    try:
        yield frozen
    finally:
        del _NORMS.eval


class Modes:
    """Puts a model in training mode. Under a training root, parts in eval mode stay so, except pretrained ones: each of
    those trains from when any of its parameters does. Its norm layers stay frozen if their parameters are, or if the
    task has called `eval()` on them.
    """

    def __init__(self, model: Any, frozen_norms: Collection[str]) -> None:
        # A peft wrapper is born in training mode, whatever the mode of the model that it stands for.
        root = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
        was_training = model.training and root.training
        resting = [module for module in model.modules() if not module.training] if was_training else []
        asleep = [part for part in transformers_parts(model).values() if was_training and not part.training]
        model.train()  # in any case, since a module may override it, as to keep its batch norms frozen
        kept = {module for name, module in model.named_modules() if name in frozen_norms}
        self._parts = [
            (part, [module for module in part.modules() if module.training and module not in kept]) for part in asleep
        ]
        self.has_pretrained_parts = bool(asleep)
        for module in (*resting, *kept):
            module.training = False
        self.wake()

    def wake(self, unless_as_in: list[list[bool]] | None = None, kept: Collection[nn.Module] = ()) -> None:
        """With the flags of an earlier moment, only the parts in which something has thawed since."""
        for place, (part, modules) in enumerate(self._parts):
            parameters = list(part.parameters())
            before = unless_as_in[place] if unless_as_in else [False] * len(parameters)
            if any(each.requires_grad and not was for each, was in zip(parameters, before, strict=True)):
                for module in modules:
                    is_frozen = isinstance(module, _NORMS) and module.affine and not module.weight.requires_grad
                    module.training |= not is_frozen and module not in kept

    @contextmanager
    def following_thaws(self) -> Iterator[None]:
        before = [[parameter.requires_grad for parameter in part.parameters()] for part, _ in self._parts]
        with noting_frozen_norms() as kept:
            yield
        self.wake(before, kept)
