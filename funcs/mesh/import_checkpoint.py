"""Convert a checkpoint in the layout of SAT-HMR's release (sat_644.pth and its kin) into a Stepkeel checkpoint.

    stepkeel mesh import_checkpoint sat_644.pth outputs/sat_644 task.smpl_dir=FOLDER

The sizes are read from the tensors. The SMPL data inside the file is left behind, as its licence requires.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from engines import UserError, load_config
from funcs.released import Release, renamed
from models.mesh.architecture import PATCH
from models.mesh.network import SatHmr

SAT_HMR = Release(
    name="SAT-HMR",
    credit='SAT-HMR is by Su, Ma, Su and Wang: "SAT-HMR: Real-Time Multi-Person 3D Mesh Estimation via Scale-Adaptive '
    'Tokens", CVPR 2025, arXiv 2411.19824.',
    url="https://huggingface.co/ChiSu001/SAT-HMR",
    terms="The weights stay under their authors' terms, which are stated where they publish them. They predict SMPL "
    "bodies, and were trained on AGORA, BEDLAM and Human3.6M among others; SMPL and those datasets are licensed for "
    "non-commercial research only. This checkpoint holds no SMPL model: get yours from https://smpl.is.tue.mpg.de.",
)
HEAD_WIDTH = 64  # of every DINOv2 model

# Aliases, constants that are recomputed, and the licensed body.
_IGNORED = re.compile(r"decoder\.decoder\.bbox_embed\..*|cam_intrinsics|z_order_map|[xy]_coords|human_model\..*")
# Applied in order to each name.
_RENAMES = (
    (r"^encoder_cr_token", "encoder.class_token"),
    (r"^encoder_pos_embeds", "encoder.position_table"),
    (r"^level_embed", "encoder.level_vectors"),
    (r"^encoder_patch_proj\.1", "encoder.cell_embedding"),
    (r"^encoder_patch_proj(\.0)?", "encoder.patch_embedding"),
    (r"^encoder\.additional_blocks", "encoder.cell_blocks"),
    (r"^enc_inter_norm", "encoder.map_norm"),
    (r"^scale_head", "encoder.map_head"),
    (r"^feature_proj", "encoder.to_memory"),
    (r"\.attn\.qkv", ".qkv"),
    (r"\.attn\.proj", ".attention_out"),
    (r"\.mlp\.", "."),
    (r"\.ls1\.gamma", ".attention_gain"),
    (r"\.ls2\.gamma", ".mlp_gain"),
    (r"^decoder\.decoder", "decoder"),
    (r"\.sa_(\w+)_proj", r".self_attention.\1"),
    (r"\.ca_(\w+)_proj", r".cross_attention.\1"),
    (r"\.qcontent\.", ".query."),
    (r"\.qpos\.", ".query_position."),
    (r"\.qpos_sine\.", ".query_sine."),
    (r"\.kcontent\.", ".key."),
    (r"\.kpos\.", ".key_position."),
    (r"\.v\.", ".value."),
    (r"\.linear1", ".feedforward.layers.0"),
    (r"\.linear2", ".feedforward.layers.1"),
    (r"\.query_scale", ".centre_gain"),
    (r"\.ref_point_head", ".anchor_encoder"),
    (r"\.ref_anchor_head", ".reference_size"),
    (r"^bbox_embed", "decoder.box_heads"),
    (r"^(pose|shape)_head", r"\1_heads"),
    (r"^cam_head", "camera_head"),
    (r"^conf_head", "confidence_head"),
    (r"^dn_enc", "noisy_content"),
    (r"^refpoint_embed\.weight", "anchor_logits"),
    (r"^tgt_embed\.weight", "query_content"),
)


def convert(release: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {renamed(name, _RENAMES): tensor for name, tensor in release.items() if not _IGNORED.fullmatch(name)}
    return {name: value.flatten(1) if name.endswith("_embedding.weight") else value for name, value in weights.items()}


def read_sizes(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """The keys of `task.model` that the tensors' shapes reveal."""

    def count(prefix: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(prefix)})

    side, _, width = weights["encoder.position_table"].shape
    queries, decoder_width = weights["query_content"].shape
    sizes = {
        "input_size": side * PATCH,
        "encoder_width": width,
        "encoder_depth": count("encoder.blocks."),
        "decoder_width": decoder_width,
        "decoder_depth": count("decoder.layers."),
        "feedforward_width": len(weights["decoder.layers.0.feedforward.layers.0.weight"]),
        "queries": queries,
        "scale_adaptive": "encoder.cell_embedding.weight" in weights,
    }
    if width % HEAD_WIDTH == 0:
        sizes["encoder_heads"] = width // HEAD_WIDTH
    if sizes["scale_adaptive"]:
        cell_blocks = count("encoder.cell_blocks.")
        sizes |= {"early_blocks": cell_blocks} if cell_blocks else {"separate_cell_blocks": False}
        levels = len(weights.get("encoder.level_vectors", ()))
        sizes |= {"pool_background": levels == 3} if levels else {"level_vectors": False}
    return sizes


def import_checkpoint(source: Path, folder: Path, overrides: Sequence[str] = ()) -> None:
    """`overrides` apply on top of the preset `mesh/paper`."""
    weights = convert(SAT_HMR.read(source))
    try:
        sizes = read_sizes(weights)
    except (KeyError, ValueError) as error:
        raise SAT_HMR.refusal(source, f"nothing in it gives {error}") from error
    if "encoder_heads" not in sizes and not any(item.startswith("task.model.encoder_heads=") for item in overrides):
        raise UserError(f"The encoder in {source} is of no DINOv2 size. Add task.model.encoder_heads=N.")
    config = load_config({"base": "mesh/paper", "task": {"model": sizes, "pretrained": None}}, overrides)
    if config.task.smpl_dir:
        config.task.smpl_dir = str(Path(config.task.smpl_dir).expanduser().absolute())
    weights = SAT_HMR.fitted(source, weights, lambda: SatHmr(config.task.model))
    summary = f"SAT-HMR at {sizes['input_size']} px finds every person in a picture, and predicts their 3D bodies."
    usage = f"--mode infer --input_dir PHOTOS{' task.smpl_dir=SMPL_FOLDER' * (not config.task.smpl_dir)}"
    SAT_HMR.write(source, folder, config, {}, weights, summary, usage)


def main(arguments: Sequence[str] | None = None) -> None:
    options = SAT_HMR.parse("mesh", __doc__, arguments)
    import_checkpoint(options.source, options.folder, options.overrides)
