"""How near each parameter is to the loss. The first backward pass tells, by its order."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import nn
from torch.compiler import is_dynamo_compiling

from asynclog.device.torch_private import is_dtensor, was_compiled

_MANY_PASSES = 1_000


class BackwardOrder:
    """Autograd's threads add to it until `finish`. After that, any thread may read it."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], goes_on: Callable[[], None]) -> None:
        """`goes_on` is called if many backward passes go by before `finish`."""
        self.has_seen_a_pass = False
        self._arrivals: dict[str, int] = {}  # in their order: how often each has had a gradient
        self._parameters = parameters
        self._goes_on = goes_on
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrive, name))
            for name, parameter in parameters.items()
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        ]

    def finish(self) -> None:
        """Compiled and sharded code hand over many gradients at once, in no order that helps."""
        while self._handles:
            self._handles.pop().remove()
        if any(was_compiled(each) or is_dtensor(each) for each in self._parameters.values()):
            self._arrivals = {}
        self._parameters, self._goes_on = {}, lambda: None  # which would keep the model alive

    def nearest(self, names: list[str]) -> str:
        """Of names in the order of their declaration. Unless the pass told, that is the last."""
        places = {name: place for place, name in enumerate(list(self._arrivals))}
        return min(names, key=places.__getitem__) if places.keys() >= set(names) else names[-1]

    def _arrive(self, name: str, parameter: nn.Parameter) -> None:
        if not is_dynamo_compiling():
            self.has_seen_a_pass = True
            self._arrivals[name] = count = self._arrivals.get(name, 0) + 1
            if count == _MANY_PASSES:
                self._goes_on()
