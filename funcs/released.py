"""What the recipes' `import_checkpoint` commands share: reading a file that a method's authors released, holding it to
our network, and writing a checkpoint whose model card credits them.
"""

import argparse
import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from engines import Config, Parser, UserError, save_weights
from engines.files import file_digest

Renames = Iterable[tuple[str, str | Callable[[re.Match[str]], str]]]

_MOST_NAMED = 4
# A training checkpoint holds its learning rates as NumPy floats, pickled under NumPy 1's module name or NumPy 2's.
_SCALAR = np.float64().__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


@dataclass(frozen=True)
class Release:
    """One group's published weights."""

    name: str  # as its authors call it
    credit: str  # who made it, and the paper to cite
    url: str  # where they publish the files
    terms: str  # whole sentences on the licence of the weights and of their training data

    def parse(self, recipe: str, description: str, arguments: Sequence[str] | None) -> argparse.Namespace:
        """`source`, `folder` and `overrides`, from the words after `stepkeel <recipe> import_checkpoint`."""
        parser = Parser(f"stepkeel {recipe} import_checkpoint", description, f"The files are published at {self.url}")
        parser.add_argument("source", type=_path, metavar="FILE", help="the authors' .pth file, or a .safetensors one")
        parser.add_argument("folder", type=_path, metavar="OUT", help="a new folder for the checkpoint")
        parser.add_argument("overrides", nargs="*", metavar="dotted.key=value", help="settings to store with it")
        return parser.parse(arguments)

    def read(self, source: Path, within: str = "") -> dict[str, Tensor]:
        """The file's tensors, or those under its key `within`, without DDP's `module.`. None of its code is run."""
        if not source.is_file():
            raise UserError(f"There is no file {source}. Download {self.name}'s weights from {self.url}")
        try:
            with torch.serialization.safe_globals(_NUMPY_NUMBERS):
                is_safetensors = source.suffix.lower() == ".safetensors"
                stored = load_file(source) if is_safetensors else torch.load(source, "cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as e:
            raise UserError(
                f"{source} is cut short, is no checkpoint, or holds more than tensors and numbers. Download it again "
                f"from {self.url}"
            ) from e
        state = stored.get(within, stored) if isinstance(stored, Mapping) else None
        if not isinstance(state, Mapping) or not state or not all(isinstance(v, Tensor) for v in state.values()):
            raise self.refusal(source, f"it holds no dict of tensors{f' under {within!r}' if within else ''}")
        if broken := [name for name, tensor in state.items() if tensor.is_floating_point() and tensor.isnan().any()]:
            raise UserError(f"{source} holds NaN in {_some(broken)}, as a diverged run does. Use another checkpoint.")
        return {str(name).removeprefix("module."): tensor for name, tensor in state.items()}

    def refusal(self, source: Path, cause: str) -> UserError:
        return UserError(f"{source} is not a whole {self.name} checkpoint: {cause}. Nothing was written.")

    def fitted(self, source: Path, weights: Mapping[str, Tensor], build: Callable[[], nn.Module]) -> dict[str, Tensor]:
        """`weights`, under our names, in the network's dtypes. A tensor too many, too few or misshapen is refused."""
        with torch.device("meta"):
            wanted = build().state_dict()
        misfits = {
            "missing": [name for name in wanted if name not in weights],
            "unexpected": [name for name in weights if name not in wanted],
            "of another shape": [
                name for name in wanted if name in weights and weights[name].shape != wanted[name].shape
            ],
        }
        if found := [f"{len(names)} tensor(s) {kind} ({_some(names)})" for kind, names in misfits.items() if names]:
            raise self.refusal(source, "; ".join(found))
        return {name: weights[name].to(like.dtype) for name, like in wanted.items()}

    def write(
        self,
        source: Path,
        folder: Path,
        config: Config,
        facts: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        summary: str,
        usage: str,
    ) -> None:
        """`summary` says what the network is and does. `usage` is the flags to follow `--checkpoint FOLDER`."""
        card = (
            "---\nlibrary_name: stepkeel\n---",
            f"# {self.name}, imported into Stepkeel",
            summary,
            f"```bash\nstepkeel --checkpoint FOLDER_OR_HUB_NAME {usage}\n```",
            "## Credit",
            f"{self.credit} They publish their weights at <{self.url}>. These were converted, with no further "
            f"training, from a file whose SHA-256 is `{file_digest(source)}`.",
            "## Terms",
            self.terms,
        )
        save_weights(folder, config, facts, weights, "\n\n".join(card) + "\n")
        print(f"Wrote {folder}. {summary}\n{self.terms}\nNext: stepkeel --checkpoint {folder} {usage}")


def renamed(name: str, renames: Renames) -> str:
    """`renames` are (pattern, replacement) pairs, applied in order."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if names[_MOST_NAMED:] else "")
