"""What a real CUDA or MPS device would refuse, and what would make the host wait for it."""

from functools import cache
from pathlib import Path

import torch
import torchgen
import yaml

# Those that call `alertNotDeterministic` on CUDA. `F.interpolate` and `F.pad` steer around some of them.
_NEVER_DETERMINISTIC = {
    *(f"grid_sampler_{n}d_backward" for n in (2, 3)),
    *(f"_adaptive_avg_pool{n}d_backward" for n in (2, 3)),
    *(f"adaptive_max_pool{n}d_backward" for n in (2, 3)),
    *(f"fractional_max_pool{n}d_backward" for n in (2, 3)),
    *(f"max_unpool{n}d" for n in (2, 3)),
    *(f"reflection_pad{n}d_backward" for n in (1, 3)),
    *(f"replication_pad{n}d_backward" for n in (1, 2, 3)),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{mode}2d_aa_backward" for mode in ("bilinear", "bicubic")),
    *("avg_pool3d_backward", "_ctc_loss_backward", "histc", "put", "index_reduce"),
}
# In PyTorch 2.11, the oldest that we admit. What the installed one lacks is read from its own table.
_MPS_LACKED = {
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward", "_cdist_backward", "index_reduce", "nonzero_static"),
    *("linalg_qr", "_cholesky_solve_helper", "_assert_async", "_standard_gamma", "_sample_dirichlet", "lcm"),
}
_MPS_USES_THE_HOST = {"_linalg_svd", "embedding_renorm"}  # with a warning
_ALWAYS_WAIT = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
    *("_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_lstsq"),
}
_INDEXING = {"index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl"}
_COPIES = {"copy", "_to_copy", "_foreach_copy"}
_MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
_HALVES = (torch.float16, torch.bfloat16)


class Call:
    def __init__(self, operation, args, kwargs, tensors, kind, destination):
        self.operation, self.args, self.kwargs = operation, args, kwargs
        self.tensors = tensors  # all of those among the arguments
        self.kind = kind  # of the device: "cuda" or "mps"
        self.destination = destination  # of the result: that, or "cpu"
        self.name, self.writes = _describe(operation)

    def __getitem__(self, name):
        for position, argument in enumerate(self.operation._schema.arguments):
            if argument.name == name:
                return (
                    self.args[position] if position < len(self.args) else self.kwargs.get(name, argument.default_value)
                )
        return None


@cache
def _describe(operation):
    """Its name, which its in-place form shares, and whether it writes to an argument."""
    return operation._opname.removesuffix("_"), operation._schema.is_mutable


def refusals(call):
    if torch.utils.data.get_worker_info():
        yield "a loader worker uses the device"
    if _mixes_devices(call):
        yield f"{call.name} mixes tensors on the host and on the device"
    if call.kwargs.get("generator") is not None:
        yield f"{call.name} draws on the device from a generator of the host"
    if call.name.startswith("_fused_") and not _layouts_agree(call):
        yield f"{call.name} is given a parameter, gradient and moments of unequal strides or types"
    if call.name == "_to_copy" and _copy_direction(call) == "host" and call["non_blocking"]:
        yield "a non-blocking copy to the host, which can be read before it has arrived"
    yield from _cuda_refusals(call) if call.kind == "cuda" else _mps_refusals(call)


def result_refusal(result):
    if result.is_mps and result.dtype in (torch.float64, torch.complex128):
        return "MPS has no float64"
    return None


def _cuda_refusals(call):
    name = call.name
    if name in _MATRIX_PRODUCTS and not call.args[0].is_floating_point():
        yield f"CUDA has no {name} of integers"
    if torch.are_deterministic_algorithms_enabled() and (
        name in _NEVER_DETERMINISTIC
        or (name == "nll_loss2d_forward" and call["reduction"])
        or (name == "bincount" and call["weights"] is not None)
        or (name in ("median", "nanmedian") and call["dim"] is not None)
        or (name == "scatter_reduce" and call["reduce"] == "prod")
    ):
        yield f"CUDA has no deterministic {name}"


def _mps_refusals(call):
    name = call.name
    if name in _MPS_LACKED or (call.operation._name in _without_mps_kernel() and name not in _MPS_USES_THE_HOST):
        yield f"MPS has no {name}"
    if name == "grid_sampler_3d" and call["interpolation_mode"]:
        yield "MPS has no nearest-neighbour grid_sampler_3d"
    if name == "convolution" and call["transposed"] and call.args[0].ndim == 5 and call.args[0].dtype in _HALVES:
        yield "MPS has no transposed 3D convolution in half precision"
    if name == "_adaptive_avg_pool2d":
        sides = zip(call.args[0].shape[-2:], call["output_size"], strict=True)
        if any(max(pair) % min(pair) for pair in sides):
            yield "MPS has no adaptive pooling between sizes that do not divide"
    if _copy_direction(call) == "device" and call["non_blocking"]:
        yield "MPS may read the source of a non-blocking copy after it has been freed"


@cache
def _without_mps_kernel():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_text(), yaml.CBaseLoader)}

    def back_ends(entry):
        return " ".join(
            [*entry.get("dispatch", ()), *entries.get(entry.get("structured_delegate"), {}).get("dispatch", ())]
        )

    found = {name: back_ends(entry).replace(",", "").split() for name, entry in entries.items()}
    general = {
        "MPS",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
        "CompositeImplicitAutograd",
    }
    return {f"aten::{name}" for name, keys in found.items() if "CPU" in keys and not general & set(keys)}


def _mixes_devices(call):
    """A host tensor may be a scalar operand, an index into a device tensor, or one end of a copy."""
    at_home = [tensor for tensor in call.tensors if tensor.is_cpu]
    if not at_home or len(at_home) == len(call.tensors) or call.name in _COPIES:
        return False
    if call.name in _INDEXING:
        values = call["values"]
        return call.args[0].is_cpu or (values is not None and values.is_cpu and values.ndim > 0)
    writes_to_host = call.writes and call.kwargs.get("out", call.tensors[0]).is_cpu
    return writes_to_host or call.name in ("cat", "stack") or any(tensor.ndim for tensor in at_home)


def _layouts_agree(call):
    def layout(tensor):
        return tensor.dtype, [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]

    parameters, *others = (tensors for tensors in call.args[:4] if tensors and isinstance(tensors, list))
    return all(list(map(layout, tensors)) == list(map(layout, parameters)) for tensors in others)


def _copy_direction(call):
    if call.name not in _COPIES:
        return None
    source_is_host = call.tensors[-1].is_cpu
    target_is_host = call.destination == "cpu" if call.name == "_to_copy" else call.tensors[0].is_cpu
    return None if source_is_host == target_is_host else "host" if target_is_host else "device"


def wait(call):
    """Why the host would wait for a CUDA device here, if it would."""
    name = call.name
    if name in _ALWAYS_WAIT:
        return {"_local_scalar_dense": "reads a value"}.get(name, name)
    if name == "repeat_interleave" and call["output_size"] is None:
        return "repeat_interleave without output_size"
    if name in _INDEXING:
        indices, values = [index for index in call["indices"] if index is not None], call["values"]
        host_scalar = values is not None and values.is_cpu
        if any(index.dtype == torch.bool for index in indices):
            is_masked_fill = host_scalar and len(indices) == 1 and not indices[0].is_cpu and not call["accumulate"]
            return None if is_masked_fill else "indexes by a mask"
        if any(index.is_cpu for index in indices):
            return "indexes by a list or a host tensor"
        return "assigns a Python number through indices" if host_scalar else None
    if (direction := _copy_direction(call)) and not call["non_blocking"] and call.tensors[-1].numel():
        return f"blocking copy to the {direction}"
    return None
