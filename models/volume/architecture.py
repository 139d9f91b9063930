"""UNet Studio's architecture strings (F.-C. Yeh, arXiv:2308.02363): parsing, checking and writing them.

A string has one line per encoder level, fine to coarse, then one per decoder level, coarse to fine. `+` separates
layers and `,` their options. `keep_x`, `keep_y` and `keep_z` are our addition: a layer that halves or doubles the
resolution leaves those axes alone.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from engines.errors import InputError, did_you_mean

AXES = "zyx"  # the order of a tensor's spatial axes
ACTIVATIONS = ("relu", "leaky_relu", "elu")

_KEEPS = tuple(f"keep_{axis}" for axis in AXES)
_OPTIONS_OF_KIND = {
    "conv": ("ks", "stride", *_KEEPS),
    "conv_trans": ("ks", "stride", *_KEEPS),
    "max_pool": _KEEPS,
    "upsample": _KEEPS,
    "norm": (),
    "bnorm": (),
}
_NUMBERED = ("conv", "conv_trans", "ks", "stride")
_KERNELS_AND_STRIDES = {"conv": ((3, 1), (3, 2), (1, 1)), "conv_trans": ((2, 2),)}  # the first is the default
_MAX_CHANNELS = 4096


@dataclass(frozen=True)
class Layer:
    text: str
    kind: str
    channels: int  # 0 where the layer keeps its input's
    kernel: int
    stride: tuple[int, int, int]
    activation: str | None


@dataclass(frozen=True)
class Architecture:
    encoder: list[list[Layer]]
    decoder: list[list[Layer]]

    @property
    def head(self) -> Layer:
        return self.decoder[-1][-1]

    @property
    def text(self) -> str:
        """Without spaces, one line per level."""
        return "\n".join("+".join(layer.text for layer in line) for line in self.encoder + self.decoder)

    @property
    def multiple(self) -> tuple[int, ...]:
        """What the input's sides (z, y, x) must be multiples of."""
        strides = [layer.stride for line in self.encoder for layer in line if layer.kind in ("conv", "max_pool")]
        return tuple(math.prod(stride[axis] for stride in strides) for axis in range(3))


def parse_architecture(text: str) -> Architecture:
    """Lines end in a newline or `/`; spaces and blank lines are ignored."""
    rows = [row for line in re.split(r"[\n\r/]", text) if (row := "".join(line.split()))]
    if len(rows) < 3 or len(rows) % 2 == 0:
        raise InputError(
            f"The architecture has {len(rows)} lines. L levels take 2L-1 lines (3, 5, 7 ...): L for the encoder, then "
            "L-1 for the decoder."
        )
    lines = [[_parse_layer(part, number) for part in row.split("+")] for number, row in enumerate(rows, 1)]
    levels = (len(lines) + 1) // 2
    architecture = Architecture(lines[:levels], lines[levels:])
    if architecture.head.kind != "conv":
        raise InputError(
            f"The architecture ends in '{architecture.head.text}'. End it with the convolution that gives one channel "
            "per class, such as conv4,ks1,stride1."
        )
    _check_resolutions(architecture)
    return architecture


def default_architecture(
    widths: Sequence[int], outputs: int, norm: str = "norm", halvings: Sequence[int] | None = None
) -> str:
    """Two convolutions per level, and a head on every decoder level.

    Axis i of (z, y, x) is halved only at the last `halvings[i]` changes of level, so that a coarse or short axis waits
    until the others have caught up.
    """

    def keeps(level: int) -> str:
        counts = halvings or [len(widths)] * 3
        return "".join(f",{keep}" for keep, count in zip(_KEEPS, counts, strict=True) if level < len(widths) - count)

    def block(width: int, first_stride: str = "1") -> str:
        return "+".join(f"conv{width},ks3,stride{stride}+{norm},leaky_relu" for stride in (first_stride, "1"))

    def rise(level: int) -> str:
        return f"+conv_trans{widths[level - 1]},ks2,stride2{keeps(level)}" if level else ""

    last = len(widths) - 1
    encoder = [block(width, f"2{keeps(level)}" if level else "1") for level, width in enumerate(widths)]
    encoder[last] += rise(last)
    decoder = [f"{block(widths[level])}+conv{outputs},ks1,stride1{rise(level)}" for level in reversed(range(last))]
    return "\n".join(encoder + decoder)


def _parse_layer(text: str, line: int) -> Layer:
    def refuse(problem: str) -> InputError:
        return InputError(f"Architecture line {line}, layer '{text}': {problem}")

    options: dict[str, int] = {}
    known = {*_OPTIONS_OF_KIND, *_NUMBERED, *_KEEPS, *ACTIVATIONS}
    for option in text.split(","):
        parts = re.fullmatch(r"([A-Za-z_]+)([0-9]{0,9})", option)
        if not parts:
            raise refuse(f"'{option}' is not a name with an optional number, such as conv16. Look for a stray + or ,")
        name, number = parts.groups()
        if name == "avg_pool" or name.endswith("_xy"):
            raise refuse(f"{name} is one of UNet Studio's inference-only layers, which are not supported.")
        if name not in known:
            raise refuse(f"'{name}' is unknown. {did_you_mean(name.lower(), known)}")
        if name in options:
            raise refuse(f"{name} appears twice. Put + between layers.")
        if bool(number) != (name in _NUMBERED):
            raise refuse(f"{name} takes no number." if number else f"{name} needs a number, as in conv16,ks3,stride1.")
        options[name] = int(number or 0)

    kinds = [name for name in options if name in _OPTIONS_OF_KIND]
    activations = [name for name in options if name in ACTIVATIONS]
    if len(kinds) != 1 or len(activations) > 1:
        raise refuse(f"give one of {', '.join(_OPTIONS_OF_KIND)} and at most one activation. Put + between layers.")
    kind = kinds[0]
    if stray := sorted(options.keys() - {kind, *_OPTIONS_OF_KIND[kind], *ACTIVATIONS}):
        raise refuse(f"{kind} does not take {stray[0]}.")
    kernel, stride = (2, 2) if kind in ("max_pool", "upsample") else (1, 1)
    if allowed := _KERNELS_AND_STRIDES.get(kind):
        kernel, stride = options.get("ks", allowed[0][0]), options.get("stride", allowed[0][1])
        if (kernel, stride) not in allowed:
            raise refuse(f"{kind} takes {' or '.join(f'ks{k},stride{s}' for k, s in allowed)}.")
        if not 1 <= options[kind] <= _MAX_CHANNELS:
            raise refuse(f"give 1 to {_MAX_CHANNELS} channels.")
    z, y, x = (1 if keep in options else stride for keep in _KEEPS)
    return Layer(text, kind, options[kind], kernel, (z, y, x), activations[0] if activations else None)


def _check_resolutions(architecture: Architecture) -> None:
    """Each decoder line must receive its skip's resolution, and the last head the input's."""

    def after(scale: list[float], line: list[Layer]) -> list[float]:
        for layer in line:
            power = -1 if layer.kind in ("conv_trans", "upsample") else 1
            scale = [side * stride**power for side, stride in zip(scale, layer.stride, strict=True)]
        return scale

    def words(scale: list[float]) -> str:
        return ", ".join(f"1/{side:g} in {axis}" for side, axis in zip(scale, AXES, strict=True))

    scales = [[1.0, 1.0, 1.0]]
    for line in architecture.encoder:
        scales.append(after(scales[-1], line))
    scale = scales.pop()
    for number, line in enumerate(architecture.decoder, len(architecture.encoder) + 1):
        if scale != scales[-1]:
            raise InputError(
                f"Architecture line {number} receives the resolution {words(scale)}, but its skip from line "
                f"{len(scales) - 1} has {words(scales[-1])}. Each encoder line after the first should halve it "
                f"(stride2 or max_pool), and line {number - 1} should end by doubling it (conv_trans or upsample)."
            )
        scale = after(scales.pop(), line)
    if scale != [1, 1, 1]:
        raise InputError(
            f"The architecture's output has the resolution {words(scale)}. Its last line must return to the input's."
        )
