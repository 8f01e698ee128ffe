"""`logger.capture()`, in real CUDA graphs and in a fake that replays the CPU's ops."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from asynclog import AsyncLogError, AsyncLogger
from asynclog.device import devices
from asynclog.watch import outputs
from support.device import FakeDevice
from support.waits import no_syncs
from support.watching import (
    ALL,
    CLIPS,
    Block,
    assert_curves,
    batches,
    make,
    plain_training,
    train_clipped,
)


class HostGraph(TorchDispatchMode):
    """As in a CUDA graph, what the capture changes in place is as before once it is over."""

    def __init__(self):
        super().__init__()
        self.ops, self.undo = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable:
            self.undo += [(x, x.clone()) for x in tree_leaves(args[0])]
        result = op(*args, **kwargs or {})
        if "profiler" not in str(op) and not op.is_view:
            self.ops.append((partial(op, *args, **kwargs or {}), result, op._schema.is_mutable))
        return result

    @torch.no_grad()
    def replay(self):
        for run, result, is_in_place in self.ops:
            new = run()
            for target, source in zip(tree_leaves(result), tree_leaves(new), strict=True):
                if not is_in_place and torch.is_tensor(target):
                    target.data.copy_(source)


@pytest.fixture
def capturing(real_device, monkeypatch):
    """A context manager that gives the graph."""

    @contextmanager
    def on_the_gpu():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            yield graph

    @contextmanager
    def on_the_host():
        with monkeypatch.context() as patch, HostGraph() as graph:
            patch.setattr(devices, "in_capture", lambda: True)
            patch.setattr(devices, "is_capturing", lambda _: True)
            patch.setattr(outputs, "count_dispatch_modes", lambda: 0)
            yield graph
        for tensor, before in reversed(graph.undo):
            tensor.data.copy_(before)

    if real_device == "cpu":
        FakeDevice(monkeypatch).resume()
        yield on_the_host
    else:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield on_the_gpu


def test_each_replay_has_its_point(real_device, capturing, logger, history):
    x = torch.zeros((), device=real_device)
    with logger.capture() as captured, capturing() as graph:
        logger.log(x.add_(1))
        logger.log({"a": {"half": x.half()}, "pair": torch.stack([x, -x]), "count": x.long()})
        x.add_(10)  # a value is logged as it was at its call
        logger.log(x, name="later")
    with no_syncs(real_device):
        for step in range(300):
            graph.replay()
            captured.log(step)
            x.sub_(10)
    rising = [(step, step + 1) for step in range(300)]
    assert history() == {
        **dict.fromkeys(["loss", "a/half", "pair/0", "count"], rising),
        "pair/1": [(step, -value) for step, value in rising],
        "later": [(step, value + 10) for step, value in rising],
    }


def test_repeats_and_weights_within_a_replay_and_counted_steps(
    real_device, capturing, logger, history
):
    x = torch.zeros((), device=real_device)
    with logger.capture() as captured:
        logger.log({"warm-up": 1}, 0)
        with capturing() as graph:
            logger.log(x.add_(4))
            logger.log(x * 0, weight=x * 0 + 3)
    with logger.epoch(0) as epoch:
        for _ in range(3):
            graph.replay()
            captured.log()
    assert history()["loss"] == [(0, 1), (1, 2), (2, 3)]
    assert history()["warm-up"] == [(0, 1)] and epoch.summary() == {"loss": 2}
    logger.log(x, 3)
    assert history()["loss"][-1] == (3, 12)


@pytest.mark.parametrize("with_step", [True, False])
def test_counts_in_a_graph(real_device, capturing, logger, history, with_step):
    n = torch.zeros((), dtype=torch.int64, device=real_device)
    with logger.capture() as captured, capturing() as graph:
        logger.count("tokens", n.add_(2))
        logger.count("batches")
        logger.log(n.sub_(1))
        with pytest.raises(ValueError, match="'images' is on the host"):
            logger.count("images", 32)
        with pytest.raises(ValueError, match="the step of 'tokens' is on the host"):
            logger.count("tokens", n, 3)
    with no_syncs(real_device):
        for step in range(3):
            graph.replay()
            captured.log(step if with_step else None)
    assert history()["tokens"] == [(0, 2), (1, 5), (2, 9)]
    assert history()["batches"] == history()["loss"] == [(0, 1), (1, 2), (2, 3)]
    assert len(history()["tokens_per_second"]) == 2


@pytest.mark.parametrize("with_step", [True, False])
@pytest.mark.parametrize("every", [1, 2])
def test_a_watch_in_a_graph(real_device, capturing, logger, history, with_step, every):
    data = batches(5, real_device)
    reference = plain_training(data)
    model, optimizer = make(real_device)
    watch, x = (
        logger.watch(model, optimizer, stats=ALL, outputs=Block, every=every),
        data[0].clone(),
    )
    with logger.capture() as captured, capturing() as graph:
        logger.log(loss := model(x))
        loss.backward()
        if with_step:
            watch.measure()
            optimizer.step()
    with no_syncs(real_device):
        for step, batch in enumerate(data):
            x.copy_(batch)
            graph.replay()
            if not with_step:
                optimizer.step()
            captured.log(step)
    assert_curves(history(), {k: v[::every] for k, v in reference.curves(ALL).items()}, rel=1e-4)
    assert len(history()["loss"]) == 5


@pytest.mark.parametrize("with_step", [True, False])
@pytest.mark.parametrize("every", [1, 2])
def test_a_graph_in_a_loop_that_clips(real_device, capturing, logger, history, with_step, every):
    def finish():
        CLIPS["in place"](model.parameters())
        optimizer.step()

    data = batches(4, real_device)
    with AsyncLogger(None) as other:
        reference = train_clipped(other, *make(real_device), data, "in place", parts=2)
    (model, optimizer), x = make(real_device), data[0].clone()
    logger.watch(model, optimizer, every=every)
    model(100 * x).backward()  # a warm-up
    optimizer.zero_grad()
    with logger.capture() as captured, capturing() as graph:
        for part in x.chunk(2):
            (loss := model(part)).backward()
        logger.log(loss)
        if with_step:
            finish()
    with no_syncs(real_device):
        for step, batch in enumerate(data):
            x.copy_(batch)
            graph.replay()
            if not with_step:
                finish()
            captured.log(step)
    assert_curves(history(), {k: v[::every] for k, v in reference.curves().items()}, rel=1e-4)


def test_with_two_graphs_of_the_passes_the_step_measures(real_device, capturing, logger, history):
    model = torch.nn.ParameterDict({"w": torch.ones((), device=real_device)})
    optimizer, graphs = torch.optim.SGD(model.parameters(), lr=0), []
    logger.watch(model, optimizer, stats="grad_max")
    (1 * model["w"]).backward()  # both graphs add to this gradient
    for factor in (2, 3):
        with logger.capture(), capturing() as graph:
            (factor * model["w"]).backward()
        graphs.append(graph)
    for logger.step, graph in enumerate(graphs * 2):
        optimizer.zero_grad(set_to_none=False)
        graph.replay()
        optimizer.step()
    assert history()["grad_max/w"] == [(0, 2), (1, 3), (2, 2), (3, 3)]


def test_a_graph_of_only_the_passes_needs_no_block(real_device, capturing, logger, history):
    data = batches(3, real_device)
    reference = plain_training(data, outputs=())
    (model, optimizer), x = make(real_device), data[0].clone()
    logger.watch(model, optimizer)
    model(100 * x).backward()  # a warm-up
    optimizer.zero_grad()
    with capturing() as graph:
        model(x).backward()
    for logger.step, batch in enumerate(data):
        x.copy_(batch)
        graph.replay()
        optimizer.step()
    assert_curves(history(), reference.curves(), rel=1e-4)


@pytest.mark.cuda
def test_a_scaler_and_compiled_code_in_a_graph(memory):
    torch.compiler.reset()
    model, optimizer = make("cuda", partial(torch.optim.AdamW, fused=True, capturable=True))
    scaler, x = torch.amp.GradScaler(init_scale=4, growth_interval=1), batches(1, "cuda")[0]
    factor, norms = torch.ones((), device="cuda"), []

    @torch.compile(fullgraph=True)
    def forward():
        logger.log(loss := model(x))
        return loss

    def train_step():
        optimizer.zero_grad()
        scaler.scale(forward() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    with AsyncLogger(memory) as logger, torch.cuda.stream(side := torch.cuda.Stream()):
        logger.watch(model, optimizer, outputs=Block)
        train_step()
        with (
            logger.capture() as captured,
            torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side),
        ):
            train_step()
        for step in range(1, 5):
            factor.fill_(torch.inf if step == 2 else 1)
            graph.replay()
            captured.log(step)
            norms.append((step, pytest.approx(model.head.bias.grad.abs().item())))
    assert memory.history["grad_norm/head.bias"][1:] == [norms[0], *norms[2:]]
    assert [step for step, _ in memory.history["output_rms/blocks.0"]] == list(range(5))
    assert [step for step, _ in memory.history["loss"]] == list(range(5))


def test_what_a_replay_would_freeze_is_refused(real_device, capturing, logger, history):
    x = torch.ones((), device=real_device)
    refused = {
        "'lr' is on the host": lambda: logger.log({"loss": x, "lr": 0.1}),
        "the step of 'loss' is on the host": lambda: logger.log(x, 3),
        "the weight of 'loss' is on the host": lambda: logger.log(x, weight=2),
        "'note' is no number": lambda: logger.log({"loss": x, "note": "text"}),
    }
    with logger.capture() as captured, capturing() as graph:
        for message, call in refused.items():
            with pytest.raises(ValueError, match=message):
                call()
        with pytest.raises(AsyncLogError, match="capturing already"):
            logger.capture().__enter__()
        with pytest.raises(AsyncLogError, match="after each replay"):
            captured.log(0)
        logger.log(x + 1)
    graph.replay()
    captured.log(0)
    assert history() == {"loss": [(0, 2)]}
    with pytest.raises(AsyncLogError, match="nothing was captured"):
        logger.capture().log(0)


def test_outside_the_block_a_capture_is_still_an_error(real_device, capturing, logger):
    model, optimizer = make(real_device)
    x = batches(1, real_device)[0]
    model(x).backward()
    watch = logger.watch(model, optimizer, outputs=Block)
    with capturing():
        for call in (partial(model, x), optimizer.step, partial(logger.log, x[0, 0] + 1)):
            with pytest.raises(AsyncLogError, match=r"logger\.capture\(\)"):
                call()
    half_captured = pytest.raises(AsyncLogError, match=r"measure\(\) was captured, but")
    with half_captured, logger.capture(), capturing():
        watch.measure()
