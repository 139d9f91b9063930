"""Turn a UNet Studio `.nz` model into a checkpoint that eval, infer and `train.init_from` accept."""

import argparse
import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import nn

from data.volume.intensity import Normalisation
from data.volume.nz_files import Records, read_records, text_of
from data.volume.plan import Placement, Plan, axes_after
from engines import UserError, load_config, save_weights
from engines.errors import InputError
from funcs.volume.planning import require_multiple, unique_class_names
from models.volume.unet import UNet

MASK_STEPS = "softmax+create_mask+argmax"
_REQUIRED_SIZES = {"channels": 2, "dimension": 3, "voxel_size": 3}


def import_nz(path: Path, folder: Path, skip_steps: bool = False) -> list[str]:
    """Write the checkpoint `folder`. Returns the model's processing steps that have no counterpart here.

    One that comes before the network changes what it sees, so it is refused unless `skip_steps` is set.
    """
    records = read_records(path)
    if "feature_string" in records:
        raise UserError(f"{path} is in UNet Studio's older .net.gz format, which is not supported. Use a .nz model.")
    for name, size in _REQUIRED_SIZES.items():
        if len(records.get(name, ())) != size or not (np.isfinite(records[name]) & (records[name] > 0)).all():
            raise UserError(f"{path} lacks '{name}' ({size} numbers above 0), so it is not a whole .nz model.")
    architecture = text_of(records, "architecture")
    plan = _plan_of(records)
    model = _model_of(records, architecture, plan, path)
    require_multiple(f"The dimension in {path}", plan.patch, model.multiple)

    before = [step for step in re.findall(r"\w+", text_of(records, "preproc")) if step != "zscore_nonzero"]
    if before and not skip_steps:
        raise UserError(
            f"{path} prepares scans by {', '.join(before)}, which is not supported. Pass --skip_steps if you will do "
            "that to the scans yourself."
        )
    steps = re.findall(r"\w+", text_of(records, "postproc", MASK_STEPS))
    postprocess = "mask" if "create_mask" in steps else "argmax"
    single = [label for label in _numbers(records, "single_component_label") if label in plan.label_ids[1:]]
    overrides = [f"task.inference.postprocess={postprocess}", f"task.inference.single_component_labels={single}"]
    facts = {"plan": asdict(plan), "architecture": architecture}
    facts["nz"] = {name: text_of(records, name) for name in ("orientation", "report")}
    save_weights(folder, load_config("volume/template_gpu", overrides), facts, model.state_dict())
    return [*before, *(step for step in steps if step not in MASK_STEPS.split("+"))]


def _plan_of(records: Records) -> Plan:
    inputs, classes = (int(count) for count in records["channels"])
    if max(inputs, classes) > 4096:
        raise UserError(f"The model claims {inputs} inputs and {classes} classes; the limit is 4096. Fetch it again.")
    shape = [int(side) for side in records["dimension"][::-1]]
    strategy = text_of(records, "fov_strategy", "align_top")
    standardised = "zscore_nonzero" in text_of(records, "preproc")
    names = {label: name.strip() for label, name in enumerate(text_of(records, "labels").splitlines(), 1) if name}
    return Plan(
        channels=[Normalisation("otsu_zscore_nonzero" if standardised else "otsu")] * inputs,
        spacing=[float(size) for size in records["voxel_size"][::-1]],
        patch=shape,
        placement=cast(Placement, strategy if strategy in ("align_top", "image", "sliding_window") else "centre"),
        field_of_view=shape,
        label_ids=list(range(classes)),
        class_names=unique_class_names(list(range(classes)), names),
        target_scales=[],
        axes=axes_after(text_of(records, "orientation")),
    )


def _model_of(records: Records, architecture: str, plan: Plan, path: Path) -> UNet:
    try:
        with torch.device("meta"):  # no memory is spent before the sizes are known to agree
            sizes = [parameter.numel() for parameter in UNet(architecture, len(plan.channels)).parameters()]
    except InputError as error:
        raise UserError(f"{path}: {error}") from None
    names = itertools.takewhile(records.__contains__, (f"tensor{index}" for index in itertools.count()))
    tensors = [records[name] for name in names]
    for index, (size, tensor) in enumerate(itertools.zip_longest(sizes, tensors)):
        if size != (found := None if tensor is None else tensor.size):
            raise UserError(
                f"{path}: tensor{index} has {found or 0} values, but its architecture needs {size or 0}. "
                "Fetch it again."
            )
    model = UNet(architecture, len(plan.channels))
    if model.out_channels != plan.outputs:
        raise UserError(f"{path} declares {plan.outputs} classes, but its architecture gives {model.out_channels}.")
    for parameter, tensor in zip(model.parameters(), tensors, strict=True):
        parameter.detach().copy_(torch.from_numpy(tensor.astype(np.float32)).view(parameter.shape))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm3d) and module.running_var is not None:
            module.running_var.fill_(1 - module.eps)  # the file has no statistics: the layer is weight * x + bias
    return model


def _numbers(records: Records, name: str) -> list[int]:
    """Stored as numbers or as text."""
    values = records.get(name, np.empty(0))
    is_text = values.dtype == np.uint8 and values[-1:].tolist() == [0]
    return [int(number) for number in (re.findall(r"\d+", text_of(records, name)) if is_text else values)]


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="stepkeel volume import_nz", description=__doc__)
    parser.add_argument("model", type=Path, help="the .nz file")
    parser.add_argument("checkpoint", type=Path, help="a new folder")
    parser.add_argument("--skip_steps", action="store_true", help="leave out preprocessing that is not supported")
    arguments = parser.parse_args(words)
    if ignored := import_nz(arguments.model, arguments.checkpoint, arguments.skip_steps):
        print(f"warning: the processing steps {', '.join(ignored)} are not supported and left out.", file=sys.stderr)
    print(f"Wrote {arguments.checkpoint}")
