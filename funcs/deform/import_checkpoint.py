"""Convert DRDM's released weights (000000_cmr_recresacnet.pth) into a Stepkeel checkpoint that makes variants.

    stepkeel deform import_checkpoint 000000_cmr_recresacnet.pth outputs/drdm

Whether the network is 2D or 3D is read from the tensors.
"""

from collections.abc import Sequence

from engines import UserError, load_config
from funcs.released import Release
from models.deform.drdm import DrdmNet

DRDM = Release(
    name="DRDM",
    credit="DRDM is by Zheng et al.: Deformation-Recovery Diffusion Model, Medical Image Analysis 110:103987 (2026).",
    url="https://github.com/jianqingzheng/def_diff_rec",
    terms="The authors publish these weights in their repository, which is under the Apache License 2.0. The scans "
    "that they were trained on have terms of their own.",
)
# The authors' setting for lung CT. The preset is theirs for cardiac MR.
VOLUMES = {"grid": {"shape": [128, 128, 128]}, "diffusion": {"scale": 1.0}, "inference": {"variants": {"strength": 64}}}


def main(arguments: Sequence[str] | None = None) -> None:
    options = DRDM.parse("deform", __doc__, arguments)
    state = DRDM.read(options.source, within="model_state_dict")
    if "conv_out.weight" not in state or (dims := state["conv_out.weight"].ndim - 2) not in (2, 3):
        raise DRDM.refusal(options.source, "it has no 2D or 3D conv_out.weight")
    config = load_config({"base": "deform/drdm"} | ({"task": VOLUMES} if dims == 3 else {}), options.overrides)
    if config.task.network.architecture != "drdm" or len(config.task.grid.shape) != dims:
        raise UserError(f"{options.source} is DRDM's {dims}D network. Keep task.network, and give {dims} grid sides.")
    weights = DRDM.fitted(options.source, state, lambda: DrdmNet(dims))
    summary = f"DRDM's {dims}D network, which makes plausible variants of an image and its labels."
    DRDM.write(options.source, options.folder, config, {}, weights, summary, "--mode infer --input_dir SCANS")
