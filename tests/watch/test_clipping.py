"""A watch gives gradients as backward left them, however the loop clips. Nothing may wait."""

import math
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from asynclog import AsyncLogger, read_jsonl
from asynclog.watch import stepper
from asynclog.watch.model import Parameters
from support.ranks import torchrun
from support.waits import Waits, no_syncs
from support.watching import (
    CLIPS,
    Reference,
    assert_curves,
    batches,
    make,
    train_clipped,
)

GRADIENTS = ("grad_norm", "grad_max", "grad_zeros")
by_norm = CLIPS["norm"]


@pytest.fixture
def measurements(monkeypatch):
    """Gets one item whenever gradients are measured."""
    found, measure = [], Parameters.measure

    def counted(self, source, *others):
        found.extend([source] * (source == "grad"))
        return measure(self, source, *others)

    monkeypatch.setattr(Parameters, "measure", counted)
    return found


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(("parts", "set_to_none"), [(1, True), (2, True), (2, False)])
def test_however_the_loop_clips(real_device, logger, history, clip, parts, set_to_none):
    (model, optimizer), data = make(real_device), batches(3, real_device)
    logger.watch(model, optimizer)
    with no_syncs(real_device):
        reference = train_clipped(logger, model, optimizer, data, clip, parts, set_to_none)
    assert_curves(history(), reference.curves())


def test_the_training_is_bit_for_bit_what_it_was(real_device):
    def trained(watches):
        model, optimizer = make(real_device, torch.optim.AdamW)
        with AsyncLogger(None) as logger:
            if watches:
                logger.watch(model, optimizer)
            train_clipped(logger, model, optimizer, batches(3, real_device), parts=2)
        return [*model.parameters(), *(p.grad for p in model.parameters())]

    assert all(map(torch.equal, trained(False), trained(True)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", ["norm", "value", "replaced"])
def test_with_a_grad_scaler(real_device, logger, history, fused, clip):
    model, optimizer = make(real_device, partial(torch.optim.AdamW, fused=fused))
    scaler = torch.amp.GradScaler(real_device, init_scale=256, growth_interval=1)
    logger.watch(model, optimizer)
    data = batches(4, real_device)
    reference = train_clipped(logger, model, optimizer, data, clip, parts=2, scaler=scaler)
    assert scaler.get_scale() == 256 * 2**4
    assert_curves(history(), reference.curves())


def test_a_penalty_that_is_added_after_the_unscaling(logger, history):
    (model, optimizer), scaler = make(), torch.amp.GradScaler("cpu")
    reference = Reference(model)
    logger.watch(model, optimizer)
    for logger.step, x in enumerate(batches(2)):
        optimizer.zero_grad()
        scaler.scale(model(x)).backward()
        scaler.unscale_(optimizer)
        model.head.weight.square().sum().backward()
        reference.before(logger.step)
        by_norm(model.parameters())
        scaler.step(optimizer)
        scaler.update()
    assert_curves(history(), reference.curves())


@pytest.mark.cuda
@pytest.mark.parametrize("fused", [False, True])
def test_a_watch_adds_no_wait_to_a_scaler(fused):
    def waits(watches):
        model, optimizer = make("cuda", partial(torch.optim.AdamW, fused=fused))
        data, scaler = batches(6, "cuda"), torch.amp.GradScaler(init_scale=256)
        with AsyncLogger(None) as logger, Waits() as found:
            if watches:
                logger.watch(model, optimizer)
            train_clipped(logger, model, optimizer, data[:1], parts=2, scaler=scaler)
            found.start()
            train_clipped(logger, model, optimizer, data[1:], parts=2, scaler=scaler, first=1)
        return found.places

    unwatched = waits(False)
    assert unwatched or fused  # an unfused optimizer's scaler waits, which shows that this counts
    assert not waits(True) - unwatched


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_one_pass(real_device, logger, history, measurements, reentrant):
    model, optimizer = make(real_device, run=partial(checkpoint, use_reentrant=reentrant))
    data = [x.requires_grad_() for x in batches(3, real_device).clone().unbind()]
    logger.watch(model, optimizer)
    reference = train_clipped(logger, model, optimizer, data, parts=2)
    assert_curves(history(), reference.curves())
    assert len(measurements) == 6


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "both passes", "autograd"])
def test_compiled(real_device, logger, history, what):
    torch.compiler.reset()
    compile = partial(torch.compile, backend="inductor" if real_device == "cuda" else "aot_eager")
    (model, optimizer), data = make(real_device), batches(3, real_device)
    reference, forward = Reference(model), compile(model) if what == "model" else model
    logger.watch(model, optimizer)

    def backward(x):
        forward(x).backward()

    with torch._dynamo.config.patch(compiled_autograd=what == "autograd"):
        compiled = backward if what == "model" else compile(backward)
        for logger.step, x in enumerate(data):
            optimizer.zero_grad()
            for part in x.chunk(2):
                compiled(part)
            reference.before(logger.step)
            by_norm(list(model.parameters()))
            optimizer.step()
    assert_curves(history(), reference.curves())


@pytest.mark.slow
def test_a_whole_step_that_is_compiled(real_device, logger, history):
    torch.compiler.reset()
    (model, optimizer), data = make(real_device), batches(3, real_device)
    logger.watch(model, optimizer)

    @torch.compile(backend="inductor" if real_device == "cuda" else "aot_eager")
    def train_step(x):
        optimizer.zero_grad()
        model(x).backward()
        by_norm(list(model.parameters()))
        optimizer.step()

    for logger.step, x in enumerate(data):
        train_step(x)
    with AsyncLogger(None) as other:
        reference = train_clipped(other, *make(real_device), data)
    assert_curves(history(), reference.curves(), rel=1e-4)


def test_a_closure_that_clips(logger, history):
    model, optimizer = make()
    reference = Reference(model)
    logger.watch(model, optimizer)

    def closure():
        optimizer.zero_grad()
        model(x).backward()
        reference.before(logger.step)
        by_norm(model.parameters())

    for logger.step, x in enumerate(batches(3)):  # noqa: B007
        optimizer.step(closure)
    assert_curves(history(), reference.curves())


@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_accelerate(logger, history, clip):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    try:
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(*make())
        reference = Reference(model)
        logger.watch(model, optimizer)
        for index, x in enumerate(batches(6)):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(x))
                if accelerator.sync_gradients:
                    reference.before(index // 2)
                    getattr(accelerator, clip)(model.parameters(), 1e-3)
                    logger.log(loss, index // 2)
                optimizer.step()
                optimizer.zero_grad()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    assert_curves(history(), reference.curves())


@pytest.mark.parametrize("set_to_none", [False, True])
def test_passes_that_leave_these_gradients_alone(logger, history, measurements, set_to_none):
    """The halves of a GAN, and a gradient penalty, come between the clipping and the step."""
    (first, its), (second, others) = make(), make(depth=1)
    both = nn.ModuleDict({"a": first, "b": second})
    reference = Reference(both)
    logger.watch(both, [its, others], stats=GRADIENTS)
    for logger.step, x in enumerate(batches(3)):
        both.zero_grad(set_to_none)
        first(x).backward()
        unclipped = [p.grad.clone() for p in first.parameters()]
        by_norm(first.parameters())
        torch.autograd.grad(first(x), list(first.parameters()))
        second(x).backward()
        reference.before(logger.step)
        names = [f"a.{name}" for name, _ in first.named_parameters()]
        reference._kept[logger.step]["grad"].update(zip(names, unclipped, strict=True))
        by_norm(second.parameters())
        its.step()
        others.step()
    assert_curves(history(), reference.curves(GRADIENTS))
    assert len(measurements) == 6


class StopGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


@pytest.mark.parametrize("how", ["inputs", "frozen", "stopped", "no graph"])
def test_a_graph_with_these_weights_that_adds_no_gradient(real_device, logger, history, how):
    """As a generator's pass through the critic does, between the critic's clipping and its step."""
    model, optimizer = make(real_device)
    reference = Reference(model)
    logger.watch(model, optimizer)
    for logger.step, x in enumerate(batches(2, real_device)):
        optimizer.zero_grad()
        model(x).backward()
        reference.before(logger.step)
        by_norm(model.parameters())
        loss = model(fake := x.clone().requires_grad_())
        if how == "inputs":
            loss.backward(inputs=[fake])
        elif how == "frozen":
            model.requires_grad_(False)
            loss.backward()
            model.requires_grad_(True)
        elif how == "stopped":
            StopGradient.apply(loss).backward()
        else:
            loss.detach().requires_grad_().backward()
        optimizer.step()
    assert_curves(history(), reference.curves())


@pytest.mark.parametrize("ops", [0, 100])
def test_micro_batches_that_reach_different_weights(real_device, logger, history, monkeypatch, ops):
    """Every gradient is looked at before a pass only if no weight is close to the loss."""
    seen, version_of = [], stepper.version_of
    monkeypatch.setattr(stepper, "version_of", lambda x: seen.append(x) or version_of(x))
    model, optimizer = make(real_device)
    reference = Reference(model)
    logger.watch(model, optimizer)
    for logger.step, x in enumerate(batches(2, real_device)):
        optimizer.zero_grad()
        for part in (model, model.blocks[1], model.blocks[2].up):
            loss = part(x).sum()
            for _ in range(ops):
                loss = -loss
            loss.backward()
        reference.before(logger.step)
        by_norm(model.parameters())
        optimizer.step()
    assert_curves(history(), reference.curves())
    assert bool(seen) == bool(ops)


def test_a_critic_that_gets_gradients_from_the_generators_pass(logger, history):
    (critic, its), generator = make(), nn.Linear(8, 8)
    reference = Reference(critic)
    logger.watch(critic, its)
    for logger.step, x in enumerate(batches(4)):
        its.zero_grad()
        if logger.step % 2:  # no pass adds these to `.grad`
            found = torch.autograd.grad(critic(x), list(critic.parameters()))
            for parameter, gradient in zip(critic.parameters(), found, strict=True):
                parameter.grad = gradient
            reference.before(logger.step)
        else:
            critic(x).backward()
            reference.before(logger.step)
            by_norm(critic.parameters())
        its.step()
        critic(generator(x)).backward()
    assert_curves(history(), reference.curves())


@pytest.mark.parametrize("steps_anyway", [False, True])
def test_a_batch_that_the_loop_drops(logger, history, steps_anyway):
    (model, optimizer), data = make(), batches(4)
    data[2] = math.nan
    reference = Reference(model)
    logger.watch(model, optimizer, stats=GRADIENTS)
    for logger.step, x in enumerate(data):
        model(x).backward()
        if logger.step != 2:
            reference.before(logger.step)
        if not (is_good := by_norm(model.parameters()).isfinite()):
            optimizer.zero_grad()
        if is_good or steps_anyway:
            optimizer.step()
        optimizer.zero_grad()
    assert_curves(history(), reference.curves(GRADIENTS))


def test_steps_that_every_leaves_out_cost_no_measurement(logger, history, measurements):
    model, optimizer = make()
    logger.watch(model, optimizer, every=3)
    reference = train_clipped(logger, model, optimizer, batches(7), parts=2)
    assert_curves(history(), {name: x[::3] for name, x in reference.curves().items()})
    assert len(measurements) == 6


def test_an_optimizer_that_steps_inside_the_pass(logger, history):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    logger.watch(model, optimizer, stats="grad_max")
    for logger.step in range(3):
        model(torch.ones(1)).backward()
    assert history()["grad_max/weight"] == [(0, 1), (1, 2), (2, 3)]


def test_another_threads_pass_that_ends_during_the_clipping(logger, history):
    model, optimizer = make()
    reference, began, clipped = Reference(model), threading.Event(), threading.Event()
    logger.watch(model, optimizer)

    def wait_for_clipping(_):
        began.set()
        assert clipped.wait(30)

    other = torch.ones((), requires_grad=True)
    other.register_hook(wait_for_clipping)
    thread = threading.Thread(target=(2 * other).backward)
    for logger.step, x in enumerate(batches(2)):
        optimizer.zero_grad()
        model(x).backward()
        reference.before(logger.step)
        if logger.step:
            thread.start()
            assert began.wait(30)
        by_norm(model.parameters())
        if logger.step:
            clipped.set()
            thread.join()
        optimizer.step()
    assert_curves(history(), reference.curves())


@pytest.mark.parametrize("stops", [False, True])
def test_a_spike_and_a_nan_are_blamed_on_their_layer(memory, stops):
    (model, optimizer), alarms = make(), []
    factors = iter([*[1] * 10, 1_000, 1, math.nan])
    model.blocks[0].down.weight.register_hook(lambda gradient: gradient * next(factors))
    with AsyncLogger(memory, on_nonfinite=lambda *case: alarms.append(case[:2])) as logger:
        watch = logger.watch(model, optimizer)
        for step, x in enumerate(batches(1).expand(13, 4, 8)):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            if not by_norm(model.parameters()).isfinite() and stops:
                break
            optimizer.step()
            logger.log(loss, step)
    assert [(x.step, x.layers) for x in watch.spikes] == [(10, ("blocks.0.down.weight",))]
    assert alarms == [("grad_norm/blocks.0.down.weight", 12)]


RANKS = """
from contextlib import nullcontext
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from support.waits import no_syncs
from support.watching import CLIPS, batches, make

device = "{device}"
mesh, data = init_device_mesh(device, (world,)), batches(3, device, size=8)

def sharded(model):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model

def train(name, wrap, clip, holds_back, set_to_none=True):
    model = wrap(make(device)[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
    with AsyncLogger(name + ".jsonl", distributed=True) as logger:
        logger.watch(model, optimizer)
        for step, x in enumerate(data):
            optimizer.zero_grad(set_to_none)
            for index, part in enumerate(x.chunk(2)):
                syncs = bool(index) or not holds_back
                if wrap is sharded:
                    model.set_requires_gradient_sync(syncs)
                    model.set_reshard_after_backward(syncs)
                with nullcontext() if syncs or wrap is sharded else model.no_sync():
                    loss = model(part.chunk(world)[rank])
                    with no_syncs(device if step > 1 else "cpu"):
                        loss.backward()
            CLIPS[clip](list(model.parameters()))
            optimizer.step()
            logger.log(loss, step)

ddp = torch.nn.parallel.DistributedDataParallel
views = lambda model: ddp(model, gradient_as_bucket_view=True)
train("ddp", ddp, "norm", False)
train("ddp-no-sync", ddp, "value", True)
train("views", views, "norm", False, set_to_none=False)
train("views-no-sync", views, "in place", True)
train("fsdp", sharded, "norm", False)
train("fsdp-no-sync", sharded, "in place", True)
train("fsdp-zeroed", sharded, "norm", True, set_to_none=False)
report()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU there")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_ddp_and_fsdp2(device, tmp_path):
    """On a GPU there is one rank, as NCCL takes no more for one device."""
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    backend = "gloo" if device == "cpu" else "nccl"
    reports = torchrun(ranks, RANKS.format(device=device), backend=backend)
    assert [x["warned"] for x in reports.values()] == [[]] * ranks
    model = make()[0].double()
    with AsyncLogger(None) as logger:
        optimizer, data = torch.optim.SGD(model.parameters(), lr=0), batches(3, size=8).double()
        expected = train_clipped(logger, model, optimizer, data, parts=2).curves()
    paths = list(tmp_path.glob("*.jsonl"))
    assert len(paths) == 7
    for path in paths:
        assert_curves(read_jsonl(path), expected, rel=1e-3)
