"""A watch beside torch.compile. The CPU's tests leave out inductor, which is slow to start."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

from asynclog import AsyncLogger, AsyncLogWarning
from support.waits import no_syncs
from support.watching import Block, assert_curves, batches, make, plain_training, train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def backend(real_device):
    # With buffers in place, torch 2.11 now and then trains a model to other bits, even unwatched.
    with config.patch(inplace_buffers=False):
        yield CompileCounterWithBackend("inductor" if real_device == "cuda" else "aot_eager")


def eager_curves(data, outputs=Block):
    return plain_training(data, outputs).curves()


@pytest.mark.parametrize(
    "run", [None, partial(checkpoint, use_reentrant=False)], ids=["", "recomputed"]
)
def test_one_whole_graph_and_the_same_training(real_device, logger, history, backend, run):
    data = batches(4, real_device)
    model, optimizer = make(real_device, run=run)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    logger.watch(compiled, optimizer, outputs=Block)
    train(logger, compiled, optimizer, data[:1])
    with no_syncs(real_device):
        train(logger, compiled, optimizer, data[1:], first=1)
    assert backend.frame_count == 1
    with torch.no_grad():
        compiled(100 * data[0])
    assert_curves(history(), eager_curves(data), rel=1e-4)

    plain, optimizer = make(real_device, run=run)
    with AsyncLogger(None) as unwatched:
        train(unwatched, torch.compile(plain, fullgraph=True, backend=backend), optimizer, data)
    assert all(map(torch.equal, plain.parameters(), model.parameters()))


@pytest.mark.parametrize("in_place", [False, True])
def test_blocks_that_are_compiled_singly_share_a_graph(
    real_device, logger, history, backend, in_place
):
    data = batches(2, real_device).requires_grad_()
    model, optimizer = make(real_device)
    for index, block in enumerate(model.blocks):
        if in_place:
            block.compile(fullgraph=True, backend=backend)
        else:
            model.blocks[index] = torch.compile(block, fullgraph=True, backend=backend)
    logger.watch(model, optimizer, outputs=[Block, nn.Linear])
    train(logger, model, optimizer, [x.detach().requires_grad_() for x in data])
    if torch.__version__ >= "2.11":
        assert backend.frame_count <= 1 + in_place  # there, its own hook is a graph too
    assert_curves(history(), eager_curves(data.detach(), (Block, nn.Linear)), rel=1e-4)


def test_a_whole_training_step_that_is_compiled(real_device, logger, history, backend):
    data = batches(3, real_device)
    model, optimizer = make(real_device)
    logger.watch(model, optimizer, outputs=Block)

    @torch.compile(backend=backend)
    def train_step(x, step):
        optimizer.zero_grad()
        loss = model(x)
        logger.log(loss, step)
        loss.backward()
        optimizer.step()

    for step, x in enumerate(data):
        train_step(x, step)
    assert_curves(history(), eager_curves(data), rel=1e-4)


def test_bfloat16_at_changing_sizes_is_summed_inside_the_graph(
    real_device, logger, history, backend
):
    data = [batches(1, real_device, size)[0].bfloat16() for size in (3, 5, 9)]

    def trained(logger, watch):
        model, optimizer = make(real_device)
        compiled = torch.compile(model.bfloat16(), fullgraph=True, dynamic=True, backend=backend)
        watch(compiled, optimizer, outputs=Block)
        train(logger, compiled, optimizer, data)
        return list(model.parameters())

    watched_run = trained(logger, logger.watch)
    with AsyncLogger(None) as other:
        plain_run = trained(other, lambda *_, **__: None)
    torch.testing.assert_close(watched_run, plain_run, rtol=0, atol=0)
    found, expected = history(), eager_curves([x.float() for x in data])
    assert_curves(
        {k: v for k, v in found.items() if "output" in k},
        {k: v for k, v in expected.items() if "output" in k},
        rel=0.03,
    )


@pytest.mark.cuda
def test_under_reduce_overhead(logger, history):
    data = batches(6, "cuda")
    model, optimizer = make("cuda")
    logger.watch(model, optimizer, outputs=Block)
    train(logger, torch.compile(model, fullgraph=True, mode="reduce-overhead"), optimizer, data)
    assert_curves(history(), eager_curves(data), rel=1e-4)


def test_a_model_that_was_compiled_before_gets_a_warning(logger, history):
    model, optimizer = make()
    compiled = torch.compile(model, backend="eager")
    train(logger, compiled, optimizer, batches(1))
    watch = logger.watch(compiled, optimizer, outputs=Block)
    train(logger, compiled, optimizer, batches(2), first=1)
    with pytest.warns(AsyncLogWarning, match="no output of 'blocks.0'.*torch.compiler.reset"):
        watch.close()
    assert [step for step, _ in history()["grad_norm/total"]] == [1, 2]

    torch.compiler.reset()
    with logger.watch(compiled, optimizer, outputs=Block):
        train(logger, compiled, optimizer, batches(1), first=3)
    train(logger, compiled, optimizer, batches(1), first=4)
    assert [step for step, _ in history()["output_rms/blocks.0"]] == [3]


def test_a_compiled_backward_pass_has_no_order_so_declaration_decides(memory):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(9)))
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
    with AsyncLogger(memory, on_nonfinite=lambda *case: found.append(case[:2])) as logger:
        logger.watch(model, optimizer)
        for layer in model[:7]:
            layer.weight.register_hook(lambda gradient: gradient * torch.nan)
        torch.compile(model, backend="aot_eager")(batches(1)[0]).sum().backward()
        optimizer.step()
    assert found == [("grad_norm/6.weight", 0)]
