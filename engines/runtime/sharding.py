"""Sharded models (FSDP2), and their optimizer state in `torch.distributed.checkpoint` form."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor, nn

from engines.errors import UserError, did_you_mean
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


def shard_units(model: nn.Module, class_names: Sequence[str]) -> list[nn.Module]:
    """Innermost first, as `fully_shard` needs them."""
    present = {type(module).__name__ for module in model.modules()}
    for name in class_names:
        if name not in present:
            raise UserError(f"train.shard_modules: the model has no '{name}'. {did_you_mean(name, present)}")
    return [module for module in reversed(list(model.modules())) if type(module).__name__ in class_names]


def shard(root: nn.Module, class_names: Sequence[str], ranks: Ranks) -> nn.Module:
    """Collective. Replaces the parameters, so build optimizers afterwards. Returns the module to call."""
    for name, parameter in root.named_parameters():
        if parameter.ndim == 0:
            raise UserError(
                f"train.sharded: the parameter '{name.removeprefix('model.')}' is a scalar, which FSDP2 cannot shard. "
                "Give it the shape (1,), or train unsharded."
            )
        parameter.data = parameter.data.contiguous()  # FSDP2 refuses a channels-last one
    wrapped = root
    if _is_left_to_accelerate(ranks.device):
        with _in_fsdp_mode(ranks.accelerator.state, fsdp_plugin(class_names)):
            wrapped = ranks.prepare(root)
    else:
        shard_on_cpu(root, class_names, ranks.count)
    EvenUse(root, ranks.sum)
    return wrapped


def _is_left_to_accelerate(device: torch.device) -> bool:
    return device.type != "cpu"


@contextmanager
def _in_fsdp_mode(state: Any, plugin: Any) -> Iterator[None]:
    """An Accelerator that is given a plugin changes the process for good, and a later one ignores its own. So ours is
    always plain, and a process may train sharded, evaluate, and train unsharded in any order."""
    before = state.distributed_type, getattr(state, "fsdp_plugin", None)
    state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
    try:
        yield
    finally:
        state.distributed_type, state.fsdp_plugin = before


def shard_on_cpu(root: nn.Module, class_names: Sequence[str], ranks: int) -> None:
    """Accelerate silently falls back to DDP on CPUs, so there we shard with torch itself, over gloo."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (ranks,))
    for module in [*shard_units(root, class_names), root]:
        fully_shard(module, mesh=mesh)


def fsdp_plugin(class_names: Sequence[str]) -> Any:
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap" if class_names else None,
        transformer_cls_names_to_wrap=list(class_names) or None,
        reshard_after_forward=True,
        cpu_ram_efficient_loading=False,
    )


def write_shards(tensors: Mapping[str, Tensor], folder: Path, group: Any) -> None:
    """Collective over `group`: each rank writes and syncs its own part, and a failure is raised on all."""
    import torch.distributed.checkpoint as dcp

    try:
        dcp.save(dict(tensors), storage_writer=dcp.FileSystemWriter(folder), process_group=group)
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
