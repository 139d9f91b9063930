"""Sharded models (FSDP2), and their optimizer state in `torch.distributed.checkpoint` form."""

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import UserError, did_you_mean
from engines.runtime.private_apis import declared_blocks
from engines.runtime.ranks import Ranks
from engines.runtime.uneven_use import EvenUse

# What a checkpoint's `.metadata` pickle may refer to. torch's own reader would unpickle anything.
_METADATA_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "TensorProperties", "_MEM_FORMAT_ENCODING",
    },
}  # fmt: skip


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """Collective, for a sharded tensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def laid_out_like(template: Any, values: Tensor) -> Tensor:
    """`values` with the template's device, strides and sharding. Fused optimizers assume matching strides."""
    if is_sharded(template):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(
            values.to(template.device), template.device_mesh, template.placements, src_data_rank=None
        )
    return torch.empty_like(template, dtype=values.dtype).copy_(values)


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 leaves the root's parameters gathered."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def unit_classes(model: nn.Module, names: Sequence[str]) -> list[str]:
    """`names`, with "auto" replaced by the blocks that the model's parts from transformers declare."""
    present = {type(module).__name__ for module in model.modules()}
    declared = sorted(present & declared_blocks(model))
    return [each for name in names for each in (declared if name == "auto" else [name])]


def shard_units(model: nn.Module, class_names: Sequence[str]) -> list[nn.Module]:
    """Innermost first, as `fully_shard` needs them."""
    present, chosen = {type(module).__name__ for module in model.modules()}, unit_classes(model, class_names)
    for name in chosen:
        if name not in present:
            raise UserError(f"train.shard_modules: the model has no '{name}'. {did_you_mean(name, present)}")
    return [module for module in reversed(list(model.modules())) if type(module).__name__ in chosen]


def shard(root: nn.Module, units: Sequence[nn.Module], ranks: Ranks, reshard_after_forward: bool = True) -> None:
    """Collective. Moves the model to the device unit by unit, and replaces its parameters: build optimizers afterwards.

    With torch itself on every device. Accelerate shards on GPUs alone, where no test of ours could follow it.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for name, parameter in root.named_parameters():
        if parameter.ndim == 0:
            raise UserError(
                f"train.sharded: the parameter '{name.removeprefix('model.')}' is a scalar, which FSDP2 cannot shard. "
                "Give it the shape (1,), or train unsharded."
            )
        parameter.data = parameter.data.contiguous()  # FSDP2 refuses a channels-last one
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard_after_forward)
    fully_shard(root, mesh=mesh)
    EvenUse(root, ranks.sum)


def write_shards(tensors: Mapping[str, Tensor], folder: Path, group: Any) -> None:
    """Collective over `group`: each rank writes and syncs its own part, and a failure is raised on all."""
    import torch.distributed.checkpoint as dcp

    # The tensors are on the host. Copying ahead would start this thread's current GPU, which is GPU 0 on every rank.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:  # a BaseException, which would pass every handler
        raise next(iter(error.failures.values()))[0] from None


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name in _METADATA_CLASSES.get(module, ()):
            return getattr(import_module(module), name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_shards(folder: Path, template_for: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
    """Read each stored tensor in the layout of its template, whatever the process count that wrote it."""
    import torch.distributed.checkpoint as dcp

    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except pickle.UnpicklingError as error:
        raise UserError(f"{folder / '.metadata'} is not safe to load: {error}. Use another checkpoint.") from None

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    # Only tensors are asked for, and torch reads those with weights_only=True.
    tensors = {
        key: torch.empty_like(template, dtype=entry.properties.dtype)
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata) and (template := template_for(key)) is not None
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about no_dist, which is intended
        dcp.load(tensors, storage_reader=Reader(folder), no_dist=True)
    return tensors
