"""These functions check the user's arguments, and convert unusual values to plain ones.

This is the slow path. Calls that needed no conversion are cached, and skip it the next time.
Throughout, `what` is the text that names the value in an error message.
"""

import math
import numbers
import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from asynclog.capture import protocols
from asynclog.device import devices, reuse
from asynclog.device.ring import DTYPES
from asynclog.device.torch_private import is_dtensor, is_zero_tensor, overrides_dispatch
from asynclog.limits import MAX_STEP

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
INTEGERS = (int, np.integer, np.bool_)
NUMBERS = {bool, int, float, np.bool_} | {np.dtype(code).type for code in "bhilqBHILQefd"}
# For a view of a freed storage, `data_ptr()` is only its offset. Real addresses are nearly always
# far higher.
LOWEST_USUAL_ADDRESS = 2**40


def check_step(step: Any, what: str = "step") -> int:
    if isinstance(step, torch.Tensor) and not step.is_cpu:
        raise ValueError(
            f"{what} is on {step.device}, where reading it would wait: count steps in a Python int"
        )
    whole = step.item() if getattr(step, "shape", None) in ((), (1,)) else step
    if isinstance(whole, float) and whole.is_integer():
        whole = int(whole)
    if isinstance(whole, bool) or not hasattr(whole, "__index__") or hasattr(whole, "shape"):
        raise TypeError(f"{what} must be an integer, not {step!r:.60}")
    if not 0 <= whole <= MAX_STEP:
        raise ValueError(f"{what} must be between 0 and 2**63 - 1, not {whole}")
    return operator.index(whole)


def describe(value: object, name: object) -> str:
    """Return a name for a whole `log` call, to use in an error message."""
    if name is None:
        name = next(iter(value), "loss") if isinstance(value, Mapping) else "loss"
    return f"{name!r:.80}"


def check_value_is_first(value: object, name: object) -> None:
    """Catch calls in the style of Lightning's `log`, which takes the name first."""
    if isinstance(value, str) and name is None:
        raise TypeError(
            "the value comes first, not the name: "
            f"write logger.log(value, step, name={value!r:.80}), or use logger.text() for text"
        )


def mask_token(name: str, value: Any) -> Any:
    """Hide Hugging Face tokens. transformers hides them in `to_dict`, but `vars` skips that."""
    key = name.rpartition("/")[2]
    is_token = key.lower().replace("-", "_").endswith(("hub_token", "hf_token"))
    return f"<{key.upper()}>" if is_token and isinstance(value, str) else value


def plain(value: Any, what: str) -> Any:
    """Return a number, or a one-element tensor whose memory holds its value."""
    if type(value) in NUMBERS:
        return value
    if isinstance(value, torch.Tensor):
        value = plain_tensor(value, what)
        _check_one_element(value.numel(), value.shape, what)
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if protocols.has(value, "__array__"):
        array = protocols.as_array(value, what)
        if array.dtype.kind in "biuf" and not protocols.has(value, "keys"):
            _check_one_element(array.size, array.shape, what)
            return array.flat[0]
    elif protocols.has(value, "__float__") or protocols.has(value, "__index__"):
        with suppress(Exception):
            return operator.index(value) if protocols.has(value, "__index__") else float(value)
    if protocols.has(value, "update", "compute"):  # as in torchmetrics
        raise TypeError(
            f"{what} is a {type(value).__name__}, which is a metric and not its value: log the "
            "result of .compute(), called on the metric or on its collection"
        )
    fixes = {str: "use logger.text() for text", type(None): "leave out values that are missing"}
    fix = fixes.get(type(value), "pass a number, a one-element tensor or a mapping of them")
    raise TypeError(f"{what} is of type {type(value).__name__}, which cannot be logged: {fix}")


def to_tensor(value: Any, what: str) -> torch.Tensor:
    """Copy an array, or nested lists of numbers, into a tensor."""
    array = protocols.as_array(value, what)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{what} is of type {type(value).__name__}: pass a tensor or an array of real numbers"
        )
    # By kind and size: torch takes neither the other byte order nor NumPy's aliases of a dtype.
    return torch.from_numpy(array.astype(f"{array.dtype.kind}{array.itemsize}", order="C"))


def plain_weight(weight: Any, what: str) -> Any:
    """Return a float or a device tensor. The worker checks a device tensor's value later."""
    weight = plain(weight, f"the weight of {what}")
    if isinstance(weight, torch.Tensor) and not devices.is_host(weight):
        return weight
    weight = weight.item() if isinstance(weight, torch.Tensor) else weight
    if not 0 <= weight < math.inf:
        raise ValueError(f"the weight of {what} must be finite and not negative, not {weight}")
    return float(weight)


def plain_tensor(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """Return the same values in an ordinary tensor, whose address is safe to read."""
    if is_dtensor(tensor):
        tensor = _local_replica(tensor, what)
    _check_kind(tensor, what)
    if type(tensor) not in PLAIN_TENSORS and not overrides_dispatch(tensor):
        tensor = tensor.as_subclass(torch.Tensor)
    if type(tensor) in PLAIN_TENSORS and is_backed(tensor):
        return _prepare_for_copy(tensor).resolve_neg() if tensor.is_neg() else tensor
    if type(tensor) in PLAIN_TENSORS and not is_zero_tensor(tensor):
        raise ValueError(
            f"{what} has no memory of its own (its storage was freed, as FSDP does, or it is "
            "inside a torch.func transform): log it where its value exists"
        )
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if type(copy) is not torch.Tensor or "Fake" in type(tensor).__name__:
        raise ValueError(f"{what} is a fake tensor, which has no value: log a real one")
    try:
        copy.copy_(_prepare_for_copy(tensor))
    except (RuntimeError, TypeError, AssertionError) as error:
        raise TypeError(
            f"{what} is a {type(tensor).__name__}, which cannot be copied to a plain tensor: "
            "convert it first"
        ) from error
    return copy


def contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_contiguous() else _prepare_for_copy(tensor).contiguous()


def is_plain_dense(tensor: torch.Tensor, lowest_address: int = LOWEST_USUAL_ADDRESS) -> bool:
    """Test quickly whether a kernel may read all elements, at least one, from `data_ptr()` on."""
    try:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_nested:
            return False
        is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        return is_dense and tensor.data_ptr() >= lowest_address and tensor.numel() > 0
    except RuntimeError:  # no storage
        return False


def contiguous_in_any_order(tensor: torch.Tensor) -> torch.Tensor:
    """Make it contiguous, in any order. A transposed or channels-last tensor needs no copy."""
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).contiguous()


def is_backed(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor's last element lies in allocated memory."""
    if not tensor.numel():
        return True
    try:
        storage = tensor.untyped_storage()
        last = sum(
            (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        end = (tensor.storage_offset() + last + 1) * tensor.element_size()
        return bool(storage.data_ptr()) and end <= storage.nbytes()
    except RuntimeError:
        return False


def _prepare_for_copy(tensor: torch.Tensor) -> torch.Tensor:
    reuse.protect(tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def _local_replica(tensor: Any, what: str) -> Any:
    spread = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(size > 1 and not placement.is_replicate() for placement, size in spread):
        raise ValueError(
            f"{what} is a DTensor placed as {tensor.placements}, so this rank has only a part of "
            "its value: log .full_tensor(), or .to_local() with distributed=True and a reduce rule"
        )
    return tensor.to_local()


def _check_kind(tensor: torch.Tensor, what: str) -> None:
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, which has no values: log a real tensor")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"{what} is a sparse or nested tensor: log .to_dense() or a reduction")
    if tensor.is_complex():
        raise TypeError(f"{what} is complex: log its .abs(), .real or .imag")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{what} has the dtype {tensor.dtype}: convert it to a float first")


def _check_one_element(count: int, shape: tuple[int, ...], what: str) -> None:
    if count != 1:
        raise ValueError(
            f"{what} has {count} elements, in shape {tuple(shape)}, and a scalar has one: "
            "log its .mean(), pass name=[...] with a name for each, or use logger.histogram()"
        )
