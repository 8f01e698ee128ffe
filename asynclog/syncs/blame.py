"""This module finds the kind of call that waited for a GPU, its fix, and the user's line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any

import numpy as np
import torch

from asynclog.runtime import frames
from asynclog.runtime.frames import belongs_to, module_of


class Kind(Enum):
    """The value names the kind in its first sentence, and then gives the fix."""

    READ = (
        "Reads a value back. To log it, give the tensor to logger.log() or epoch.add() on that "
        "very line, before any `loss /= n` changes it. For a meter or a stop on NaN, call "
        "asynclog.to_host(loss) before backward(), and use its item() after."
    )
    PRINT = (
        "Formats a tensor. Log it, and let epoch.track() or the Console sink show it, "
        "or print epoch.running or logger.latest."
    )
    BRANCH = (
        "Branches on a tensor. To keep the branch, as for a stop on NaN, call "
        "asynclog.to_host(loss) before backward(), and test its item() after. "
        "To choose a value, use torch.where()."
    )
    SHAPE = (
        "The result's shape depends on the data. Keep it fixed: multiply by a mask, "
        "use torch.where(), or pass the size."
    )
    UPLOAD = (
        "A blocking copy. Use asynclog.to_device(batch, device), epoch.track(loader, "
        "device=device) or your framework's integration, or make the tensor before the loop."
    )
    INDEX = (
        "Copies an index to the GPU. Use a slice, or an index on the device: from "
        "torch.arange(n, device=device), or asynclog.to_device(torch.as_tensor(index), device)."
    )
    SCALER = (
        "GradScaler reads its overflow flag or its scale. Give the optimizer fused=True, and log "
        "scaler.scale(torch.ones((), device=device)) for get_scale(). bfloat16 needs no scaler."
    )
    VALIDATION = (
        "A distribution checks its arguments. Pass validate_args=False, or call "
        "torch.distributions.Distribution.set_default_validate_args(False)."
    )
    LOGGER = (
        "Waits for the logger. In the loop, read epoch.running or logger.latest, which have "
        "what has arrived. Leave the exact summary, total() and flush() for after it."
    )
    SYNCHRONIZE = (
        "Waits on purpose. To time a block, use logger.timer(); to order streams, "
        "stream.wait_stream()."
    )
    SETUP = "Moves, loads or saves a model, which is harmless outside the loop."
    OTHER = (
        "Waits somewhere inside. Look for an option that turns off a check, "
        "or make the call less often."
    )


_ALWAYS = {
    name: kind
    for kind, names in {
        Kind.READ: "item tolist cpu numpy __array__ __float__ __int__ __index__ __complex__",
        Kind.PRINT: "__repr__ __format__",
        Kind.BRANCH: "__bool__ __contains__ is_nonzero equal allclose",
        Kind.SHAPE: "nonzero argwhere masked_select unique unique_consecutive bincount",
        Kind.SYNCHRONIZE: "synchronize",
        Kind.OTHER: "inverse cholesky linalg_inv linalg_cholesky linalg_solve linalg_svd",
    }.items()
    for name in names.split()
}


def kind_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind | None:
    """Returns why this call would wait if its tensors were on a GPU, or None if it would not."""
    match name, args:
        case "to" | "cuda", [tensor, *rest] if _is_blocking_move(name, rest, kwargs):
            return Kind.READ if tensor.is_cuda else Kind.UPLOAD
        case "copy_", [target, torch.Tensor() as source, *_] if target.is_cuda != source.is_cuda:
            return Kind.UPLOAD if target.is_cuda else Kind.READ
        case "tensor" | "as_tensor" | "asarray", [data, *_] if kwargs.get("device") is not None:
            return None if isinstance(data, torch.Tensor) else Kind.UPLOAD
        case "new_tensor", [_, data] if not isinstance(data, torch.Tensor):
            return Kind.UPLOAD
        case "__setitem__", [_, index, int() | float()] if _kind_of_index(index) is Kind.SHAPE:
            return None  # torch turns it into masked_fill_
        case "__getitem__" | "__setitem__", [_, index, *_]:
            return _kind_of_index(index)
        case "where" | "one_hot", [_] if not kwargs:
            return Kind.SHAPE
        case "repeat_interleave", [_, torch.Tensor(), *_] if "output_size" not in kwargs:
            return Kind.SHAPE
    return _ALWAYS.get(name)


def _is_blocking_move(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if kwargs.get("non_blocking") or any(arg is True for arg in args):
        return False
    device = args[0] if args else kwargs.get("device")
    return name == "cuda" or isinstance(device, str | int | torch.device)


def _kind_of_index(index: object) -> Kind | None:
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list | tuple | range) or (isinstance(part, np.ndarray) and part.ndim):
            return Kind.INDEX
        if isinstance(part, torch.Tensor):
            if part.dtype == torch.bool:
                return Kind.SHAPE
            if part.ndim == 0:
                return Kind.READ
    return None


# Modules that only pass a call on, from the code that made it to the finder.
_FORWARDERS = (
    "asynclog.syncs",
    "torch._jit_internal",
    "torch._tensor",
    "torch.functional",
    "torch.overrides",
)
# Compiling and tuning kernels waits many times, but only during the first steps.
_COMPILER = (
    "torch._dynamo.convert_frame",
    "torch._inductor.runtime.benchmarking",
    "torch._inductor.runtime.triton_heuristics",
)
# Any wait inside one of these functions has the same fix.
_KINDS_INSIDE = {
    ("torch.nn.modules.module", "_apply"): Kind.SETUP,
    ("torch.nn.modules.module", "load_state_dict"): Kind.SETUP,
    ("torch.optim.optimizer", "load_state_dict"): Kind.SETUP,
    ("torch.serialization", "load"): Kind.SETUP,
    ("torch.serialization", "save"): Kind.SETUP,
    ("torch.amp.grad_scaler", "_maybe_opt_step"): Kind.SCALER,
    ("torch.amp.grad_scaler", "get_scale"): Kind.SCALER,
    ("torch.distributions.distribution", "__init__"): Kind.VALIDATION,
    ("torch.distributions.distribution", "_validate_sample"): Kind.VALIDATION,
}
# On a GPU, these have uploaded the batch before the framework moves it.
_UPLOADERS = {
    ("asynclog.integrations.accelerate", "_upload_and_send"),
    ("asynclog.integrations.transformers", "_prepare_input"),
}
# The parts of torch that read the user's tensors. The rest reads its own, such as step counts.
_READERS = (
    "torch.distributions",
    "torch.nn.utils.clip_grad",
    "torch.optim.lr_scheduler",
    "torch.utils.tensorboard",
)


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    kind: Kind
    inside: str | None  # the library's line, where the user's only called it


class Stack:
    """Holds the calling thread's frames, from the call into torch outwards to the script."""

    def __init__(self) -> None:
        outwards = frames.calling_frames()
        in_script = takewhile(lambda f: not belongs_to(f, "asynclog.syncs.script"), outwards)
        self._frames = list(dropwhile(_only_forwards, in_script))

    def site(self, kind: Kind) -> Site | None:
        """Returns the user's innermost line, or else the innermost of any library but torch."""
        if any(belongs_to(frame, *_COMPILER) for frame in self._frames):
            return None
        callers = frames.callers(self._frames)
        if (blamed := frames.users_frame(callers)) is None:
            return None
        below = self._frames[: self._frames.index(blamed)]
        for frame in below:
            kind = _KINDS_INSIDE.get(_function_of(frame), kind)
        inside = None if blamed is callers[0] else f"{module_of(callers[0])}:{callers[0].f_lineno}"
        return Site(blamed.f_code.co_filename, blamed.f_lineno, kind, inside)

    def is_host_work(self, kind: Kind) -> bool:
        """Tells whether the call would stay on the host even in a run that had a GPU."""
        if not self._frames or any(belongs_to(f, "torch.utils.data") for f in self._frames):
            return True
        if kind is Kind.UPLOAD and not _UPLOADERS.isdisjoint(map(_function_of, self._frames)):
            return True
        caller = self._frames[0]
        if belongs_to(caller, *_READERS) and kind is not Kind.UPLOAD:
            return False
        return belongs_to(caller, "torch", "asynclog")

    def caller(self) -> FrameType | None:
        return self._frames[0] if self._frames else None


def _function_of(frame: FrameType) -> tuple[str, str]:
    return module_of(frame), frame.f_code.co_name


def _only_forwards(frame: FrameType) -> bool:
    return belongs_to(frame, *_FORWARDERS) or frame.f_code.co_name == "__torch_function__"
