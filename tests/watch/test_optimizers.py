"""Scalers and optimizers that are not torch's plain ones."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from asynclog import AsyncLogWarning, read_jsonl
from support.ranks import torchrun
from support.watching import (
    ALL,
    CLIPS,
    Reference,
    assert_curves,
    batches,
    make,
    plain_training,
    train,
    train_clipped,
)


def own_scaler(methods, calls_super):
    """Each call makes a new class, so it may be younger than the first watch."""

    def unscale_(self, optimizer):
        if calls_super:
            return GradScaler.unscale_(self, optimizer)
        state, found = self._per_optimizer_states[id(optimizer)], torch.zeros(())
        state["stage"] = type(state["stage"]).UNSCALED
        state["found_inf_per_device"] = self._unscale_grads_(optimizer, 1 / self._scale, found, 0)
        return None

    def step(self, optimizer):
        if calls_super:
            return GradScaler.step(self, optimizer)
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"].name == "READY":
            unscale_(self, optimizer)
        return self._maybe_opt_step(optimizer, state)

    own = {"unscale_": unscale_, "step": step}
    return type("Scaler", (GradScaler,), {name: own[name] for name in methods})


@pytest.mark.parametrize("measure", ["never", "scaled", "unscaled"])
@pytest.mark.parametrize("calls_super", [False, True])
@pytest.mark.parametrize("methods", ["unscale_", "step", "unscale_ step"])
def test_a_scaler_with_methods_of_its_own(logger, history, methods, calls_super, measure):
    model, optimizer = make()
    reference, watch = Reference(model), logger.watch(model, optimizer, stats=ALL)
    scaler = own_scaler(methods.split(), calls_super)("cpu", growth_interval=1)
    for step, x in enumerate(batches(4)):
        optimizer.zero_grad()
        scaler.scale((loss := model(x)) * (torch.inf if step == 1 else 1)).backward()
        reference.before(step, scaler.get_scale())
        if measure == "unscaled":
            scaler.unscale_(optimizer)
        if measure != "never":
            watch.measure()
        logger.log(loss, step)
        scaler.step(optimizer)
        scaler.update()
        (reference.skipped if step == 1 else reference.after)(step)
    assert_curves(history(), reference.curves(ALL))


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


def test_the_sharded_scaler(one_rank, logger, history):
    model, optimizer = make()
    logger.watch(model, optimizer)
    reference = train_clipped(logger, model, optimizer, batches(3), scaler=ShardedGradScaler("cpu"))
    assert_curves(history(), reference.curves())


class Lookahead(torch.optim.Optimizer):
    """As timm's, it never calls `Optimizer.__init__`, so its `step` runs no hooks."""

    def __init__(self, *inner, has_hook_tables=True):
        if has_hook_tables:
            self._optimizer_step_pre_hooks = OrderedDict()
            self._optimizer_step_post_hooks = OrderedDict()
        self.param_groups = [group for each in inner for group in each.param_groups]
        self._base_optimizer, self._others = inner[0], inner[1:]

    def zero_grad(self, set_to_none=True):
        for each in (self._base_optimizer, *self._others):
            each.zero_grad(set_to_none)

    def step(self):
        for each in (self._base_optimizer, *self._others):
            each.step()


@pytest.mark.parametrize("has_hook_tables", [False, True])
@pytest.mark.parametrize("scales", [False, True])
def test_lookahead(logger, history, has_hook_tables, scales):
    model, inner = make()
    optimizer = Lookahead(inner, has_hook_tables=has_hook_tables)
    logger.watch(model, optimizer, stats=ALL)
    scaler = GradScaler("cpu", enabled=scales)
    reference = train_clipped(logger, model, optimizer, batches(3), scaler=scaler)
    assert_curves(history(), reference.curves(ALL))


def test_the_advice_for_a_wrapper_of_several_works(logger, history):
    model, _ = make()
    inner = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (model.head, model.blocks)]
    with pytest.raises(TypeError, match=r"steps of Lookahead.*pass those"):
        logger.watch(model, Lookahead(*inner, has_hook_tables=False))
    optimizer = Lookahead(*inner)
    with pytest.warns(AsyncLogWarning, match="a list of those"), logger.watch(model, optimizer):
        train(logger, model, optimizer, batches(1))
    logger.watch(model, inner)
    reference = train_clipped(logger, model, optimizer, batches(2), first=1)
    assert_curves(history(), reference.curves())


class SAM(torch.optim.Optimizer):
    """It steps with the gradient from a nearby point. A loop need not call its `step`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base_optimizer = torch.optim.SGD(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def first_step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["old"] = parameter.clone()
            parameter += 0.05 * parameter.grad
        self.zero_grad()

    @torch.no_grad()
    def second_step(self, before):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter]["old"])
        before()
        self.base_optimizer.step()

    def step(self, closure, before):
        self.first_step()
        closure()
        self.second_step(before)


@pytest.mark.parametrize("has_closure", [False, True])
def test_sam_has_the_gradient_that_it_steps_with(logger, history, has_closure):
    model, optimizer = make(optimizer=SAM)
    reference = Reference(model)
    logger.watch(model, optimizer, stats=ALL)

    def before(step):
        reference.before(step)
        CLIPS["norm"](model.parameters())

    for step, x in enumerate(batches(3)):
        optimizer.zero_grad()
        (loss := model(x)).backward()
        if has_closure:
            optimizer.step(lambda x=x: model(x).backward(), partial(before, step))
        else:
            optimizer.first_step()
            model(x).backward()
            optimizer.second_step(partial(before, step))
        reference.after(step)
        logger.log(loss, step)
    assert_curves(history(), reference.curves(ALL))


RANKS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from support.watching import ALL, batches, make, train

model = torch.nn.parallel.DistributedDataParallel(make()[0])
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
with AsyncLogger("zero.jsonl", distributed=True) as logger:
    logger.watch(model, optimizer, stats=ALL)
    train(logger, model, optimizer, batches(3).chunk(world, 1)[rank])
quiet = not [each for each in warned if each.startswith("asynclog")]

mesh = init_device_mesh("cpu", (world,))
model = parallelize_module(torch.nn.LayerNorm(8), mesh, SequenceParallel(use_local_output=True))
optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
with AsyncLogger("sequence.jsonl", distributed=True) as logger:
    watch = logger.watch(model, optimizer)
    for logger.step in range(2):
        optimizer.zero_grad()
        model(batches(1).chunk(world, 1)[rank]).sum().backward()
        if logger.step:
            for parameter in model.parameters():
                parameter.grad = parameter.grad.redistribute(placements=[Replicate()])
            watch.measure()
        optimizer.step()
report(quiet=quiet)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_zero_redundancy_and_the_advice_for_partial_gradients():
    reports = torchrun(2, RANKS)
    expected = plain_training(batches(3), outputs=()).curves(ALL)
    assert_curves(read_jsonl("zero.jsonl"), expected, rel=1e-3)
    [warning] = reports[0]["warned"]
    assert reports[0]["quiet"] and "grad_norm/total and the search for NaN" in warning
    assert "redistribute them" in warning
    assert read_jsonl("sequence.jsonl")["grad_norm/bias"] == [(1, pytest.approx(4 * 8**0.5))]
