"""Private names of torch that capture uses. Those that are only for speed have a fallback."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _private(name: str, stand_in: Callable[..., Any]) -> Any:
    return getattr(torch._C, name, stand_in)


# torch.cuda.current_stream() alone takes as long as a kernel launch.
raw_stream: Callable[[int], int] = _private(
    "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = _private("_cuda_getDevice", torch.cuda.current_device)
has_context: Callable[[int], bool] = _private(
    "_cuda_hasPrimaryContext", lambda index: torch.cuda.memory_reserved(index) > 0
)


def overrides_dispatch(tensor: torch.Tensor) -> bool:
    """Whether a subclass computes by itself, so that its own memory may not hold its value."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd makes these: they stand for zeros, and have no memory."""
    return tensor._is_zerotensor()


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then not needed
    return module is not None and isinstance(tensor, module.DTensor)


def keep_in_compiled_graphs(op: Any) -> None:
    """Stop the compiler from removing or reordering a custom op that returns nothing."""
    try:
        from torch._library.effects import EffectType

        op.register_effect(EffectType.ORDERED)
    except (ImportError, AttributeError):
        torch.fx.node.has_side_effect(op._opoverload)


def tensor_guard(examples: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """The compiler's check, in one call, that tensors have the examples' types, dtypes, devices,
    shapes and flags. It may also say no to tensors that are alike."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *examples, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        return guards.check if guards.check(*examples) else None
    except (AttributeError, TypeError, RuntimeError):
        return None
