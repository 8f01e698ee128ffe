"""This module wraps torch's private APIs, and the differences between torch releases.

An API that is used only for speed has a fallback.
"""

import sys
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from asynclog.runtime.diagnostics import warn

T = TypeVar("T")

_MOST_NODES_TO_A_LEAF = 64
_AccumulateGrad: Any = vars(torch._C._functions)["AccumulateGrad"]


def _private(name: str, fallback: Callable[..., Any]) -> Any:
    return getattr(torch._C, name, fallback)


# torch.cuda.current_stream() alone takes as long as a kernel launch.
raw_stream: Callable[[int], int] = _private(
    "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = _private("_cuda_getDevice", torch.cuda.current_device)
has_context: Callable[[int], bool] = _private(
    "_cuda_hasPrimaryContext", lambda index: torch.cuda.memory_reserved(index) > 0
)
# Gives the pinned memory that torch's allocator has cached back to the system.
empty_host_cache: Callable[[], None] = _private("_host_emptyCache", lambda: None)

# In torch 2.6, the compiler treats setting a property as a plain store, and does it after the
# graph. In 2.13 it traces the setter. Both releases trace a class's own `__setattr__`.
TRACES_SETTERS = torch.__version__ >= "2.13"


# DLPack's table of C functions that describe a tensor, from torch 2.11.
DLPACK_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

_FOREACH_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_FOREACH_DTYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}


def copy_each(targets: tuple[torch.Tensor, ...], sources: list[torch.Tensor]) -> None:
    """Copy tensors that all have one dtype. For a common dtype, a GPU needs only one launch."""
    if targets[0].dtype in _FOREACH_DTYPES:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def negate_each(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_neg(tensors)) if tensors else []


def add_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, sources)


def divide_each(tensors: list[torch.Tensor], divisor: float) -> list[torch.Tensor]:
    return list(torch._foreach_div(tensors, divisor))


def norm_of_each(
    tensors: list[torch.Tensor], order: float, dtype: torch.dtype
) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype))


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values. The public methods take only a coalesced tensor."""
    return tensor._indices(), tensor._values()


# Gives the number of autograd nodes that the calling thread has made so far.
count_autograd_nodes: Callable[[], int] = torch._C._autograd._get_sequence_nr


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class BackwardPass(NamedTuple):
    arguments: tuple[Any, ...]  # as `torch.autograd.backward` gives them to the engine
    accumulates: bool  # it adds to `.grad`, which `autograd.grad` does not

    def find_leaf(self) -> torch.Tensor | None:
        """Return a leaf whose gradient the pass adds to, if one is close to the loss.

        It follows each op's last input, as that is usually the weight. It stops at a custom
        `Function`, which need not pass a gradient on.
        """
        match self.arguments:
            case ((torch.Tensor(grad_fn=node), *_), _, _, _, ()):  # no `inputs` limit the pass
                for _ in range(_MOST_NODES_TO_A_LEAF):
                    if isinstance(node, _AccumulateGrad):
                        return node.variable if node.variable.requires_grad else None
                    if node is None or isinstance(node, torch._C._FunctionBase):
                        break
                    node = next((x for x, _ in reversed(node.next_functions) if x), None)
        return None


def wrap_backward(begin: Callable[[BackwardPass], Callable[[], None]]) -> None:
    """Call `begin` before each outermost backward pass, and call its result after that pass.

    Both functions run on the caller's thread and stream. The second runs after all of the pass's
    final callbacks, such as those of DDP and FSDP2. The compiler sees neither function.
    """
    autograd: Any = torch.autograd
    frames: Any = torch._C._dynamo.eval_frame
    run = autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            accumulates = kwargs.get("accumulate_grad", False)
            end = None if is_in_backward() else begin(BackwardPass(args, accumulates))
            frames.set_eval_frame(compiler)
            result = run(*args, **kwargs)
            frames.set_eval_frame(None)
            if end is not None:
                end()
            return result
        finally:
            frames.set_eval_frame(compiler)

    _skip_frames_of(run_backward)
    autograd._engine_run_backward = autograd.graph._engine_run_backward = run_backward


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that Python may call inside compiled code, such as a signal handler."""
    frames: Any = torch._C._dynamo.eval_frame

    def call(*args: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            frames.set_eval_frame(compiler)

    _skip_frames_of(call)
    return call


def _skip_frames_of(function: Any) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):  # in torch 2.6
        frames.skip_code(function.__code__)
    else:
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, skip)


def version_of(tensor: torch.Tensor) -> int:
    """It rises whenever the tensor is written to. FSDP2 writes to the local part."""
    try:
        return tensor._version + local_part(tensor)._version
    except RuntimeError:  # an inference tensor has none
        return 0


def is_being_exported() -> bool:
    """Tell whether a model is being traced or exported, so that ops now become part of it."""
    # In compiled code, `torch.compiler.is_exporting()` of torch 2.11 is always true.
    return _is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False)


_is_tracing: Callable[[], bool] = vars(torch.jit)["is_tracing"]
is_eager_code_traced: Callable[[], bool] = torch._C._is_tracing  # quicker


def was_compiled(parameter: torch.Tensor) -> bool:
    """Tell whether the parameter has been an input of a compiled graph."""
    return hasattr(parameter, "_dynamo_static_input_type")


def forward_hooks_of(module: torch.nn.Module) -> Any:
    return module._forward_hooks


def takes_step_hooks(optimizer: object) -> bool:
    """A subclass that never calls `Optimizer.__init__` has nowhere to keep hooks."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def scale_of(scaler: Any) -> torch.Tensor | None:
    """Return a GradScaler's scale, if it has one yet. `get_scale` would wait for the device."""
    return getattr(scaler, "_scale", None)


# A dispatch mode intercepts each op. Some, such as the fake tensor mode, would prevent our copy.
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _disable_current_modes


def without_derivatives(function: Callable[[], T]) -> T:
    """Run its ops unseen by either mode of autograd and by `torch.func`.

    These guards are C++ objects. Ctrl-C could leave one that is written in Python switched on.
    """
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableFuncTorch():
        return function()


def overrides_dispatch(tensor: torch.Tensor) -> bool:
    """Tell whether a subclass implements its own ops. Its memory may then not hold its value."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd makes these: they stand for zeros, and have no memory."""
    return tensor._is_zerotensor()


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then not needed
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or any other tensor as it is. `to_local` is slow."""
    return getattr(tensor, "_local_tensor", tensor)


def dtypes_named(*names: str) -> tuple[torch.dtype, ...]:
    """Return the dtypes with these names that this torch release has."""
    return tuple(getattr(torch, name) for name in names if hasattr(torch, name))


def define_effect(
    name: str, schema: str, function: Callable[..., Any], example: Callable[[], Any] = lambda: None
) -> Callable[..., Any]:
    """Define a custom op that compiled code runs at every call and in order, even if unused.

    `example` makes a result like that of `function`, for the compiler to trace with.
    """

    def fake(*_: object) -> Any:
        if not tags:
            _warn_of_cuda_graphs()
        _keep_order_in_inductor(op._opoverload)
        _keep_out_of_cuda_graphs(name)
        return example()

    # The tag, from torch 2.8, keeps the op out of CUDA graphs, whose replays would not run it.
    tags = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
    # The schema is spelled out because torch 2.6 cannot read `list[Tensor]` in an annotation.
    define: Any = partial(torch.library.custom_op, mutates_args=(), schema=schema, **tags)
    op = define(name, function)
    op.register_fake(fake)

    if hasattr(op, "register_effect"):  # from torch 2.10
        from torch._library.effects import EffectType

        op.register_effect(EffectType.ORDERED)
    else:
        effects: Any = import_module("torch._higher_order_ops.effects")
        effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)
        # Or inductor drops all effects from a graph that has no backward pass.
        torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)
    return op


def _keep_order_in_inductor(op: Any) -> None:
    """Stop inductor from reordering the op. This runs at tracing, as inductor is slow to import.

    Inductor in torch 2.13 records the order of effects under names that its scheduler never looks
    up, and then moves the effects, above all for CUDA graphs. The kernel class that torch 2.6 uses
    for effects keeps them in order.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is not None and hasattr(ir := lowering.ir, "EffectfulKernel"):

        def lower(*arguments: object) -> object:
            result = ir.EffectfulKernel.create(op, *arguments)
            return None if result is None else ir.TensorBox.create(result)

        lowering.lowerings.setdefault(op, lower)


def _keep_out_of_cuda_graphs(name: str) -> None:
    """Stop inductor from capturing the op in a CUDA graph. This also runs at tracing.

    Inductor in torch 2.11 looks for the `cudagraph_unsafe` tag on its wrapper around the op, and so
    does not find it.
    """
    config = sys.modules.get("torch._inductor.config")
    if name not in (names := getattr(config, "custom_should_partition_ops", [name])):
        names.append(name)


def _warn_of_cuda_graphs() -> None:
    """Warn while the compiler traces an op that lacks the `cudagraph_unsafe` tag.

    No value is lost. The compiler makes no CUDA graph of code that has a CPU tensor, such as a
    step, and logging a device tensor during a capture raises an error.
    """
    config = sys.modules.get("torch._inductor.config")
    if config is not None and config.triton.cudagraphs:
        warn(
            f"with torch {torch.__version__}, a compiled function that logs cannot use CUDA "
            "graphs: log its outputs after it returns, or upgrade to torch 2.9 or later"
        )


def tensor_guard(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return the compiler's quick check that tensors are like the examples.

    It compares types, dtypes, devices, shapes and flags. It may also reject tensors that match.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *examples, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        guards.check(*examples)  # a release that takes other arguments fails here, and not in `log`
        return guards.check
    except (AttributeError, TypeError, RuntimeError):
        return lambda *_: False


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):  # from torch 2.7
        return group.get_group_store()
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def connect_again(store: Any, timeout: timedelta) -> Any:
    """Return the store on a new connection, since a blocking call blocks a whole connection."""
    if hasattr(store, "clone"):  # from torch 2.8
        clone = store.clone()
        clone.set_timeout(timeout)
        return clone
    dist: Any = torch.distributed  # its stores have no annotations
    inner = store._underlying_non_prefix_store if isinstance(store, dist.PrefixStore) else store
    if not isinstance(inner, dist.TCPStore):
        return store  # a file or a hash table lets other calls through while one waits
    client = dist.TCPStore(inner.host, inner.port, timeout=timeout, use_libuv=inner.libuvBackend)
    if inner is store:
        return client
    # A store does not expose its prefix, which separates it from other groups and jobs on the
    # server. So the ranks agree on a new prefix: the first proposal wins.
    prefix = store.compare_set("asynclog/prefix", "", uuid.uuid4().hex)
    return dist.PrefixStore(prefix.decode(), client)
