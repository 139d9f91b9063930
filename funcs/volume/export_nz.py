"""Write a trained model as a UNet Studio `.nz` file. Large tensors are rounded to 8 bits, as the format requires."""

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from data.volume.nz_files import write_records
from engines import UserError
from engines.files import replacing
from funcs.volume.import_nz import MASK_STEPS
from funcs.volume.task import load_volume_model
from models.volume.architecture import parse_architecture


def export_nz(checkpoint: str, path: Path, overwrite: bool = False) -> list[str]:
    """Returns a warning for each part of the pipeline that the format cannot hold."""
    task, loaded = load_volume_model(checkpoint, "The checkpoint")
    plan, predict = task.plan, task.settings.inference
    architecture = parse_architecture(task.facts["architecture"])
    methods = {channel.method for channel in plan.channels}
    if not plan.label_ids:
        raise UserError(f"{checkpoint} predicts an image, but only models that predict labels can be exported.")
    if methods not in ({"otsu"}, {"otsu_zscore_nonzero"}):
        raise UserError(
            f"{checkpoint} normalises by {', '.join(sorted(methods))}, which UNet Studio would not repeat. Train with "
            "task.plan.normalisation=otsu (or otsu_zscore_nonzero)."
        )
    if "keep_" in architecture.text:
        raise UserError(
            f"{checkpoint} pools some axes less than others, which UNet Studio cannot. Train with a cubic "
            "task.plan.patch, or with a task.model.architecture without keep_x, keep_y and keep_z."
        )
    shape = np.array(plan.patch if plan.placement == "sliding_window" else plan.field_of_view)
    single = [plan.label_ids.index(label) for label in predict.single_component_labels]
    records: dict[str, str | NDArray[Any]] = {
        "channels": np.array([len(plan.channels), plan.outputs], np.int32),
        "architecture": architecture.text,
        "dimension": (shape + -shape % architecture.multiple)[::-1].astype(np.int32),
        "voxel_size": np.array(plan.spacing[::-1], np.float32),
        "fov_strategy": plan.placement,
        "preproc": "zscore_nonzero" if methods == {"otsu_zscore_nonzero"} else "",
        "postproc": MASK_STEPS if predict.postprocess == "mask" else "softmax+argmax",
        "single_component_label": np.array(single, np.int32),
        "labels": "\n".join(" ".join(name.split()) for name in plan.class_names[1:]),
        **task.facts.get("nz", {}),
    }
    for index, parameter in enumerate(_with_statistics_folded(loaded.model).parameters()):
        records[f"tensor{index}"] = parameter.detach().cpu().contiguous().numpy()
    with replacing(path, overwrite) as temporary:
        write_records(temporary, records)
    losses = {
        f"the label ids {plan.label_ids} become 0 to {plan.outputs - 1}.": plan.label_ids[-1] != plan.outputs - 1,
        "UNet Studio does not even out shading; give it bias-corrected scans.": plan.shading_mm,
        "task.inference.mask_opening is left out.": predict.mask_opening,
        "regions are left out: each voxel takes its likeliest class.": plan.region_order,
    }
    return [warning for warning, applies in losses.items() if applies]


@torch.no_grad()
def _with_statistics_folded(model: nn.Module) -> nn.Module:
    """The format's batch norm is only weight * x + bias."""
    folded = copy.deepcopy(model)
    for norm in folded.modules():
        if isinstance(norm, nn.BatchNorm3d) and norm.running_var is not None and norm.running_mean is not None:
            norm.weight.div_((norm.running_var + norm.eps).sqrt())
            norm.bias.sub_(norm.running_mean * norm.weight)
    return folded


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="stepkeel volume export_nz", description=__doc__)
    parser.add_argument("checkpoint", help="a checkpoint or run folder")
    parser.add_argument("model", type=Path, help="the .nz file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace it even if Stepkeel did not write it")
    arguments = parser.parse_args(words)
    for warning in export_nz(arguments.checkpoint, arguments.model, arguments.overwrite):
        print(f"warning: {warning}", file=sys.stderr)
    print(f"Wrote {arguments.model}")
