"""Convert an OpenPCSeg checkpoint of MinkUNet, SPVCNN or Cylinder3D into a Stepkeel checkpoint.

    stepkeel lidar import_checkpoint semkitti_spvcnn_mk18_cr10_checkpoint_epoch_36.pth outputs/spvcnn

The network and its size are read from the tensors. The classes and the grid are those of OpenPCSeg's SemanticKITTI
models; for a model that was trained otherwise, add task.dataset, task.features, task.voxel_size or task.cylinder.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines import UserError, load_config
from funcs.lidar.networks import CREDITS, build_network
from funcs.released import Release, Renames, renamed
from models.lidar.minkunet import BASE_WIDTHS, BLOCKS

OPENPCSEG = Release(
    name="OpenPCSeg",
    credit="OpenPCSeg is by Liu, Bai, Kong, Chen, Hou, Shi and Li (Shanghai AI Laboratory, 2023).",
    url="https://github.com/PJLab-ADG/OpenPCSeg",
    terms=(
        "OpenPCSeg is under the Apache 2.0 licence. Its released weights were trained on SemanticKITTI (Behley et al., "
        "2019), whose licence, CC BY-NC-SA, allows no commercial use."
    ),
)

_PRESETS = {"minkunet": "minkunet18", "spvcnn": "spvcnn", "cylinder3d": "cylinder3d"}
# Where a convolution and its norm sit in OpenPCSeg's Sequentials.
_LAYERS = {"0": "conv", "1": "norm", "3": "conv", "4": "norm"}
_UNET: Renames = (
    (r"^stem\.(\d)", lambda m: f"trunk.stem.{int(m[1]) // 3}.{_LAYERS[m[1]]}"),
    (r"^stage(\d)\.(?!0)(\d+)", lambda m: f"stage{m[1]}.blocks.{int(m[2]) - 1}"),
    (r"^(up\d)\.1", r"\1.blocks"),
    (r"^(stage\d|up\d)\.0\.net\.(\d)", lambda m: f"{m[1]}.resample.{_LAYERS[m[2]]}"),
    (r"^(stage|up)(\d)", lambda m: f"trunk.{'de' if m[1] == 'up' else 'en'}coders.{int(m[2]) - 1}"),
    (r"\.net\.(\d)", lambda m: f".{'first' if m[1] < '3' else 'second'}.{_LAYERS[m[1]]}"),
    (r"\.downsample\.(\d)", lambda m: f".shortcut.{_LAYERS[m[1]]}"),
    (r"^classifier\.0", "head"),
    (r"^point_transforms", "point_layers"),
)
# The two chains of an asymmetric block. The stem's A starts with a 1×3×3 kernel, and an encoder's B does.
_CHAINS = {
    "conv1": "A.convs.0", "bn0": "A.norms.0", "conv1_2": "A.convs.1", "bn0_2": "A.norms.1",
    "conv2": "B.convs.0", "bn1": "B.norms.0", "conv3": "B.convs.1", "bn2": "B.norms.1",
}  # fmt: skip
_POINT_NET = {"0": "0", "1": "1.0", "2": "1.1", "4": "2.0", "5": "2.1", "7": "3.0", "8": "3.1", "10": "4"}
_CYLINDER: Renames = (
    (r"^PPmodel\.(\d+)", lambda m: f"point_net.{_POINT_NET[m[1]]}"),
    (r"^fea_compression", "compress"),
    (r"^resBlock(\d)\.pool", lambda m: f"encoders.{int(m[1]) - 2}.down"),
    (r"^(downCntx|resBlock\d)\.(\w+)", lambda m: f"{m[1]}.{_CHAINS[m[2]]}"),
    (r"^downCntx\.([AB])", lambda m: f"stem.{'first' if m[1] == 'A' else 'second'}"),
    (r"^resBlock(\d)\.([AB])", lambda m: f"encoders.{int(m[1]) - 2}.block.{'first' if m[2] == 'B' else 'second'}"),
    (r"^(upBlock\d)\.(conv|bn)(\d)", lambda m: f"{m[1]}.refine.{m[2]}s.{int(m[3]) - 1}"),
    (r"^upBlock(\d)", lambda m: f"decoders.{3 - int(m[1])}"),
    (r"\.trans_dilao", ".narrow.convs.0"),
    (r"\.trans_bn", ".narrow.norms.0"),
    (r"\.up_subm", ".up"),
    (r"^ReconNet\.(conv|bn)\d_?(\d?)", lambda m: f"gate.{m[1]}s.{int(m[2] or 1) - 1}"),
    (r"\.bns\.", ".norms."),
    (r"^logits\.bias", "head_bias"),
    (r"^logits", "head"),
    (r"^change_dim", "to_points"),
    (r"^point_logits", "point_head"),
)


def network_name(source: Path, state: Mapping[str, Tensor]) -> str:
    parts = {name.partition(".")[0] for name in state}
    if "range_branch" in parts:
        raise UserError(
            f"{source} holds OpenPCSeg's RPVNet, which does not load: Stepkeel's has another range branch and no ring "
            "input. Import OpenPCSeg's MinkUNet, which scores higher, or its SPVCNN."
        )
    if "downCntx" in parts:
        return "cylinder3d"
    if "stage1" in parts:
        return "spvcnn" if "point_transforms" in parts else "minkunet"
    raise OPENPCSEG.refusal(source, f"it holds {', '.join(sorted(parts)[:4])}, and no MinkUNet, SPVCNN or Cylinder3D")


def read_sizes(name: str, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The keys of `task.model` that the tensors' shapes reveal."""
    if name == "cylinder3d":
        return {"width": weights["stem.first.convs.0.weight"].shape[-1] / 32}
    stages = [f"trunk.{side}coders.{number}.blocks." for side in ("en", "de") for number in range(4)]
    widths = [weights[f"{stage}0.first.conv.weight"].shape[-1] for stage in stages]
    blocks = tuple(len({key.split(".")[4] for key in weights if key.startswith(stage)}) for stage in stages)
    # Channel counts were rounded down, so a range of factors gives them. Take its roundest.
    least = max(count / base for count, base in zip(widths, BASE_WIDTHS[1:], strict=True))
    factors = (math.ceil(least * 10**digits) / 10**digits for digits in range(6))
    width = next((f for f in factors if [int(f * base) for base in BASE_WIDTHS[1:]] == widths), least)
    depth = next((depth for depth, counts in BLOCKS.items() if counts == blocks), None)
    return {"width": width} | ({"depth": depth} if depth else {"blocks": list(blocks)})


def in_our_order(weights: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """torchsparse lists a kernel of odd volume with x fastest, and we list every kernel with z fastest."""
    ordered = dict(weights)
    for name, layer in network.named_modules():
        if hasattr(layer, "kernel") and len(weight := weights[f"{name}.weight"]) % 2:
            by_axis = weight.unflatten(0, layer.kernel[::-1])
            ordered[f"{name}.weight"] = by_axis.transpose(0, 2).flatten(0, 2)
    return ordered


def under_our_names(name: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for key, tensor in state.items():
        is_pointwise = key.endswith(".kernel") and tensor.ndim == 2  # stored without its one offset
        ours = renamed(key, (*(_CYLINDER if name == "cylinder3d" else _UNET), (r"\.kernel$", ".weight")))
        weights[ours] = tensor[None] if is_pointwise else tensor
    return weights


def import_checkpoint(source: Path, folder: Path, overrides: Sequence[str] = ()) -> None:
    state = OPENPCSEG.read(source, within="model_state")
    name = network_name(source, state)
    try:
        weights = under_our_names(name, state)
        sizes, outputs = read_sizes(name, weights), len(weights["head_bias" if name == "cylinder3d" else "head.bias"])
    except KeyError as error:
        raise OPENPCSEG.refusal(source, f"its layers are not those of {CREDITS[name]}, at {error}") from error
    preset = {"base": f"lidar/semantickitti_{_PRESETS[name]}", "name": f"lidar/openpcseg_{name}"}
    config = load_config(preset | {"task": {"model": sizes}, "train": {"num_workers": 2}}, overrides)
    classes = config.task.label_map.names
    if outputs != len(classes) + 1:
        raise UserError(
            f"{source} has {outputs - 1} classes besides the ignored one, and {config.task.dataset} has "
            f"{len(classes)}. Add task.dataset or task.classes, with the task.features that it was trained on."
        )
    build = partial(build_network, config.task, len(classes))
    with torch.device("meta"):
        weights = in_our_order(OPENPCSEG.fitted(source, weights, build), build())
    summary = f"{CREDITS[name]} at width {sizes['width']:g} gives each point of a scan one of {len(classes)} classes."
    OPENPCSEG.write(
        source, folder, config, {"class_names": classes}, weights, summary, "--mode infer --input_dir SCANS"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    options = OPENPCSEG.parse("lidar", __doc__, arguments)
    import_checkpoint(options.source, options.folder, options.overrides)
