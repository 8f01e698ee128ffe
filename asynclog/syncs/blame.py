"""Reads the call stack to find the user's line that caused a wait."""

from dataclasses import dataclass
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Self

from asynclog.runtime import frames
from asynclog.runtime.frames import belongs_to, module_of
from asynclog.syncs.kinds import Kind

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

    def __init__(self, stack: list[FrameType]) -> None:
        self._frames = stack

    @classmethod
    def here(cls) -> Self:
        outwards = frames.calling_frames()
        in_script = takewhile(lambda f: not belongs_to(f, "asynclog.syncs.script"), outwards)
        return cls(list(dropwhile(_only_forwards, in_script)))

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
