"""A pretend GPU for a CPU build of PyTorch.

Its tensors really are on `cuda:0` or `mps:0` as far as PyTorch can tell, so the engine and the recipes take their GPU
branches, and PyTorch applies that device's own autocast rules. Each holds a host tensor, on which the arithmetic is
done once `Watch` has seen the operation. Loading it changes the process for good, so use a process of its own.
"""

import ctypes
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # imported by the optimizers, and asks the device for its properties if there seems to be one
from accelerate.state import AcceleratorState, PartialState
from torch.autograd import DeviceType
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tests.devices.rules import Call
from tests.devices.watch import Watch

IS_AVAILABLE = sys.platform == "linux" and torch.__version__.endswith("+cpu")
REQUIREMENT = "the pretend device needs a CPU build of PyTorch on Linux"

_HOST = torch.device("cpu")
_DEVICES = {kind: torch.device(kind, 0) for kind in ("cuda", "mps")}
_DECOMPOSED = torch._C.DispatchKey.CompositeImplicitAutograd
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_SLOW_IN_HALF = {"convolution", "convolution_backward", "mm", "bmm", "addmm"}
_PLAIN = {int, float, bool, type(None)}
_generator = torch.Generator()  # a device has its own, so a seed that is set on the host alone does not reach it
_drawing = threading.Lock()
_watch = None


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, kind):
        if host.is_inference() != torch.is_inference_mode_enabled():  # a view takes after its base, whatever the mode
            with torch.inference_mode(host.is_inference()):
                return cls(host, kind)
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=_DEVICES[kind]
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **(kwargs or {}))

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            _watch.fault("numpy() of a tensor on the device")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"{self.host} on a pretend {self.device}"


def _mapped(value, func):
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([item if type(item) in _PLAIN else _mapped(item, func) for item in value])
    return func(value) if isinstance(value, torch.Tensor) else value


@cache
def _is_decomposed(operation):
    return operation.has_kernel_for_dispatch_key(_DECOMPOSED) and not operation.has_kernel_for_dispatch_key("CPU")


def _plain_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """A CPU build cannot choose a kernel for MPS."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    attend = torch.ops.aten._scaled_dot_product_attention_math
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _dispatch(operation, *args, **kwargs):
    if operation is _ATTENTION:
        return _plain_attention(*args, **kwargs)
    if _is_decomposed(operation):  # autograd does this, so such operations get here only in inference mode
        return operation._op_dk(_DECOMPOSED, *args, **kwargs)
    given = []

    def on_host(tensor):
        given.append(tensor)
        return getattr(tensor, "host", tensor)

    host_args = _mapped(args, on_host)
    host_kwargs = {name: _mapped(value, on_host) for name, value in kwargs.items()}
    kind = destination = _watch.kind
    if kwargs.get("device"):
        destination, host_kwargs["device"] = kwargs["device"].type, _HOST
    host_kwargs.pop("pin_memory", None)
    call = Call(operation, args, kwargs, given, kind, destination)
    _watch.before(call)
    result = (_draw if torch.Tag.nondeterministic_seeded in operation.tags else _compute)(call, host_args, host_kwargs)
    written = {id(getattr(tensor, "host", tensor)): tensor for tensor in given} if call.writes else {}

    def on_device(host):
        tensor = written.get(id(host))
        if tensor is None:
            tensor = host if destination == "cpu" else DeviceTensor(host, destination)
        elif (tensor.shape, tensor.stride()) != (host.shape, host.stride()):  # as `out=` and `squeeze_` do
            torch.Tensor.data.__set__(tensor, DeviceTensor(host, kind))
        _watch.after(call, tensor)
        return tensor

    return _mapped(result, on_device)


def _draw(call, args, kwargs):
    with _drawing, torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(_generator.get_state())
        result = _compute(call, args, kwargs)
        _generator.set_state(torch.get_rng_state())
    return result


def _compute(call, args, kwargs):
    """On the host, which lacks a few of the half-precision kernels that GPUs have."""
    if call.name in ("_softmax", "_log_softmax") and args[2]:  # half in, float out
        return call.operation(args[0].float(), args[1], False)
    if call.name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return call.operation(*args[:3], args[0].dtype).to(args[3])
    halves = [tensor.dtype for tensor in call.tensors if tensor.dtype in (torch.float16, torch.bfloat16)]
    if call.name in _SLOW_IN_HALF and len(halves) == len(call.tensors) and len(set(halves)) == 1 and not call.writes:
        return _widened(call, args, kwargs, halves)
    try:
        return call.operation(*args, **kwargs)
    except RuntimeError as error:
        gpus_lack_it_too = call.name.lstrip("_").startswith(("linalg", "fft", "cdist"))
        if not halves or "not implemented for" not in str(error) or call.writes or gpus_lack_it_too:
            raise
    return _widened(call, args, kwargs, halves)


def _widened(call, args, kwargs, halves):
    result = call.operation(*_mapped(args, lambda part: part.float() if part.dtype in halves else part), **kwargs)
    return _mapped(result, lambda part: part.to(halves[0]) if part.is_floating_point() else part)


def _hide_from_autograd_streams():
    """Autograd insists on a stream for every accelerator, and a CPU build has none to give.

    It asks `at::accelerator::isAccelerator` through the library's table of function addresses. Point that entry at a
    function that says no.
    """
    path = (Path(torch.__file__).parent / "lib" / "libtorch_cpu.so").resolve()
    asked = ctypes.CDLL(str(path))._ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE
    refusal = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int8)(lambda device_type: False)
    old, new = (ctypes.cast(function, ctypes.c_void_p).value for function in (asked, refusal))
    replaced = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(str(path)) and line.split()[1].startswith("rw"):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            words = np.ctypeslib.as_array((ctypes.c_uint64 * ((stop - start) // 8)).from_address(start))
            replaced += int((words == old).sum())
            words[words == old] = new
    assert replaced, f"{path} is linked in a way that the pretend device does not know"
    return refusal


class _Selector(torch._C._acc.DeviceGuard):
    """What PyTorch asks to select a device before each operation. There is only one, so it does nothing."""

    def __init__(self, device_type):
        super().__init__()
        self._device_type = device_type

    def type_(self):
        return self._device_type


def _install_selector(device_type):
    """Python can register one for the custom back end alone, so it is moved from that slot to the one we want."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    custom = int(DeviceType.PrivateUse1)
    slots = (ctypes.c_void_p * (custom + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    selector = _Selector(device_type)
    assert torch._C._acc.register_python_privateuseone_device_guard(selector)
    slots[int(device_type)], slots[custom] = slots[custom], None
    return selector


@cache
def _load():
    """Returns what has to stay alive."""
    assert IS_AVAILABLE, REQUIREMENT
    selectors = [_install_selector(DeviceType.CUDA), _install_selector(DeviceType.MPS)]
    kernels = torch.library.Library("_", "IMPL")
    for key in ("CUDA", "MPS"):  # for factories such as `empty`, which have no DeviceTensor to dispatch on
        kernels.fallback(_dispatch, key)
    overrides = torch.library.Library("aten", "IMPL")
    overrides.impl(_ATTENTION, _plain_attention, "AutogradMPS")
    for plain_types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        plain_types.append(DeviceTensor)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=)` then copies where we can see it
    torch.__future__.set_swap_module_params_on_conversion(True)  # `Module.to` then changes a parameter's class
    torch.autograd.set_multithreading_enabled(False)
    return selectors, kernels, overrides, _hide_from_autograd_streams()


def _pinned(tensor, device=None):
    """A copy with the same strides, which like the real one fails for an expanded tensor."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _empty(*args, pin_memory=False, _real=torch.empty, **kwargs):
    return _real(*args, **kwargs)


@contextmanager
def pretending(kind):
    """Inside, this machine has one device of the kind "cuda" or "mps". Yields the Watch of what is done on it."""
    global _watch
    _load()
    _watch = Watch(kind)
    answers = {
        "torch.accelerator.is_available": True,
        "torch.accelerator.current_accelerator": torch.device(kind),
        "torch.accelerator.current_device_index": 0,
        "torch.accelerator.device_count": 1,
        "torch.accelerator.set_device_index": None,
        "torch.accelerator.synchronize": None,
        "torch.optim.Optimizer._accelerator_graph_capture_health_check": None,
        f"torch.{kind}.is_available": True,
        f"torch.{kind}.device_count": 1,
        f"torch.{kind}.synchronize": None,
        f"torch.{kind}.empty_cache": None,
    }
    if kind == "cuda":
        answers |= {"torch.cuda._lazy_init": None, "torch.cuda.is_bf16_supported": True}
        answers |= {"torch.cuda.max_memory_allocated": 0, "torch.cuda.is_current_stream_capturing": False}
    else:
        answers |= {f"torch.backends.mps.{name}": True for name in ("is_available", "is_built", "is_macos_or_newer")}
    stand_ins = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    stand_ins |= {f"torch.{kind}.manual_seed": _generator.manual_seed, "torch.Tensor.pin_memory": _pinned}
    stand_ins[f"torch.{kind}.get_rng_state"] = lambda device=None: _generator.get_state()
    stand_ins[f"torch.{kind}.set_rng_state"] = lambda state, device=None: _generator.set_state(state)
    stand_ins["torch.empty"] = _empty  # there is no pinned memory to give
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        stack.enter_context(mock.patch.dict("os.environ", {"ACCELERATE_USE_CPU": "false"}))
        stack.callback(torch.use_deterministic_algorithms, False)
        for state in (AcceleratorState, PartialState):  # Accelerate chooses its device once per process
            state._reset_state()
            stack.callback(state._reset_state)
        yield _watch
