"""Starting the encoder from a DINOv2 model (Oquab et al., 2023) in the transformers format."""

from typing import Any

import torch
from torch import Tensor

from engines import UserError
from engines.hub import from_pretrained
from models.mesh.architecture import PATCH
from models.mesh.encoder import Encoder, resize_table

_ADVICE = "Or set task.pretrained=null to train from scratch."
_BLOCK_LAYERS = {"norm1": "norm1", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


def _block_weights(source: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {"attention_gain": source["layer_scale1.lambda1"], "mlp_gain": source["layer_scale2.lambda1"]}
    # transformers has used both sets of names.
    attention = ("attention.query", "attention.key", "attention.value", "output.dense")
    if "attention.q_proj.weight" in source:
        attention = ("q_proj", "k_proj", "v_proj", "o_proj")
    for kind in ("weight", "bias"):
        *qkv, out = (source[f"attention.{name}.{kind}"] for name in attention)
        weights |= {f"qkv.{kind}": torch.cat(qkv), f"attention_out.{kind}": out}
        weights |= {f"{ours}.{kind}": source[f"{theirs}.{kind}"] for ours, theirs in _BLOCK_LAYERS.items()}
    return weights


@torch.no_grad()
def load_dinov2(encoder: Encoder, name: str) -> None:
    """The cell embedding and the cells' own blocks start as copies of the patch embedding and the first blocks."""
    from transformers import AutoConfig, Dinov2Model

    sizes = encoder.sizes
    config = from_pretrained(AutoConfig, name, "task.pretrained", advice=_ADVICE)
    if config.model_type != "dinov2" or (config.patch_size, config.mlp_ratio) != (PATCH, 4) or config.use_swiglu_ffn:
        raise UserError(
            f"task.pretrained: {name} is not a DINOv2 model with 14-px patches, a plain MLP and no registers. "
            "Use facebook/dinov2-small or facebook/dinov2-base."
        )
    theirs = (config.hidden_size, config.num_hidden_layers, config.num_attention_heads)
    if theirs != (sizes.encoder_width, sizes.encoder_depth, sizes.encoder_heads):
        raise UserError(
            f"task.pretrained: {name} does not fit the encoder. Set task.model.encoder_width={theirs[0]} "
            f"task.model.encoder_depth={theirs[1]} task.model.encoder_heads={theirs[2]}."
        )
    options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    source, report = from_pretrained(Dinov2Model, name, "task.pretrained", advice=_ADVICE, **options)
    if missing := sorted(set(report["missing_keys"]) - {"embeddings.mask_token"}):
        raise UserError(f"task.pretrained: {name} lacks weights such as {missing[0]}. Download it again.")

    class_position, table = source.embeddings.position_embeddings[0].tensor_split([1])
    side = round(len(table) ** 0.5)
    encoder.position_table.copy_(resize_table(table.unflatten(0, (side, side)), len(encoder.position_table)))
    encoder.class_token.copy_(source.embeddings.cls_token[0] + class_position)
    projection = source.embeddings.patch_embeddings.projection
    encoder.patch_embedding.load_state_dict({"weight": projection.weight.flatten(1), "bias": projection.bias})
    encoder.norm.load_state_dict(source.layernorm.state_dict())
    for block, layer in zip(encoder.blocks, source.encoder.layer, strict=True):
        block.load_state_dict(_block_weights(layer.state_dict()))
    if sizes.scale_adaptive:
        encoder.cell_embedding.load_state_dict(encoder.patch_embedding.state_dict())
        encoder.cell_blocks.load_state_dict(encoder.blocks[: len(encoder.cell_blocks)].state_dict())
