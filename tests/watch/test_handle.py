"""What `logger.watch` takes, what it leaves on a model, and how it ends."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning
from support.interrupts import each_point
from support.watching import (
    ALL,
    Block,
    Net,
    batches,
    make,
    train,
    watched,
)


@pytest.mark.parametrize(
    ("outputs", "names"),
    [
        ("blocks.?", ["blocks.0", "blocks.1"]),
        (["head", "*.1.up"], ["blocks.1.up", "head"]),
        (lambda model: model.blocks, ["blocks.0", "blocks.1"]),
        (lambda model: (model, model.head), ["head", "model"]),
        ("blocks*0*", ["blocks.0", "blocks.0.down", "blocks.0.up"]),
    ],
)
def test_the_ways_to_choose_outputs(logger, history, outputs, names):
    model, optimizer = make(depth=2)
    outputs = outputs(model) if callable(outputs) else outputs
    logger.watch(model, optimizer, stats=["output_max"], outputs=outputs)
    train(logger, model, optimizer, batches(1))
    assert sorted(watched(history())) == [f"output_max/{name}" for name in names]


def test_of_a_tuple_or_a_mapping_the_first_floats_count(logger, history):
    class Several(nn.Linear):
        def forward(self, x):
            return {"none": None, "rest": (x.long(), [x * 0 + 3 + 0 * self.bias]), "last": x}

    model = Several(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    logger.watch(model, optimizer, stats=(), outputs=Several)
    train(logger, lambda x: model(x)["rest"][1][0].sum(), optimizer, batches(1))
    assert watched(history()) == {
        "output_rms/model": [(0, pytest.approx(3))],
        "output_max/model": [(0, 3)],
    }


def test_a_copy_of_a_watched_model_has_no_trace_of_it(logger, history):
    model, optimizer = make()
    model.head.register_forward_hook(max)
    watch = logger.watch(model, optimizer, stats=ALL, outputs=[Block, model.head])
    torch.save((model, optimizer), saved := io.BytesIO())
    assert b"asynclog" not in saved.getvalue()
    model.watch = watch
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [list(x._forward_hooks.values()) for x in (other.head, other.blocks[0])] == [
            [max],
            [],
        ]
        other.watch.measure()
        assert other.watch.spikes == []
    model.head._forward_hooks.popitem(last=False)
    train(logger, model, optimizer, batches(2))
    assert len(history()["output_rms/head"]) == 2


def test_a_watched_model_exports_as_it_is(logger):
    model, optimizer = make()
    logger.watch(model, optimizer, outputs=Block)
    if hasattr(torch.compiler, "is_exporting"):
        assert "asynclog" not in str(torch.export.export(model, (batches(1)[0],)).graph)
    assert "asynclog" not in str(torch.fx.symbolic_trace(model).graph)


@pytest.mark.parametrize("closes", ["watch", "logger"])
def test_closing_takes_every_hook_off(memory, closes):
    model, optimizer = make()
    with AsyncLogger(memory) as logger:
        watch = logger.watch(model, optimizer, outputs=Block)
        train(logger, model, optimizer, batches(2))
        (watch if closes == "watch" else logger).close()
        model(batches(1)[0]).backward()
        watch.measure()
        optimizer.step()
    assert [step for step, _ in memory.history["grad_norm/total"]] == [0, 1]
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert not any(x._forward_hooks or vars(x._forward_hooks) for x in model.modules())
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert not logger._recorder.step_clock._sources
    with pytest.raises(AsyncLogError, match="closed"):
        logger.watch(model, optimizer)


def test_a_watch_keeps_its_logger_but_a_logger_keeps_no_model(memory):
    model, optimizer = make()
    logger = weakref.ref(AsyncLogger(memory).watch(model, optimizer)._watcher._context.logger)
    gc.collect()
    with logger() as logger:
        train(logger, model, optimizer, batches(1))
        gone = weakref.ref(model)
        del model, optimizer
        gc.collect()
        assert gone() is None
    assert len(memory.history["grad_norm/total"]) == 1


def test_hooks_that_never_run_get_a_warning(logger):
    model, optimizer = make()
    model.spare = Block(8)
    logger.watch(model, optimizer, outputs=Block)
    with pytest.warns(AsyncLogWarning, match="no output of 'spare'"):
        train(logger, model, optimizer, batches(10))
    watch = logger.watch(model, torch.optim.SGD(model.parameters()))
    train(logger, model, optimizer, batches(1), first=10)
    with pytest.warns(AsyncLogWarning, match="optimizer has not stepped"):
        watch.close()


def test_a_tensor_that_cannot_be_read_is_left_out_with_a_warning(logger, history):
    model, optimizer = make()
    model.absent = nn.Parameter(torch.ones(3, device="meta"))
    logger.watch(model, optimizer)
    with pytest.warns(AsyncLogWarning, match="leaves out the weight of 'absent'.*meta device"):
        train(logger, model, optimizer, batches(1))
    assert "weight_norm/head.bias" in history()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": len}, TypeError, "takes a torch.nn.Module"),
        ({"optimizer": None}, TypeError, "takes a torch optimizer"),
        ({"optimizer": []}, TypeError, "takes a torch optimizer"),
        ({"model": Net()}, ValueError, "holds none of this model's parameters"),
        ({"stats": ["grad_mean"]}, ValueError, "'grad_mean' is no statistic"),
        ({"stats": None}, ValueError, "None is no statistic"),
        ({"stats": "output_rms"}, ValueError, "needs outputs="),
        ({"stats": []}, ValueError, "nothing would be watched"),
        ({"outputs": "layers.*"}, ValueError, r"fits outputs='layers.\*'. It has head \(Linear\)"),
        ({"outputs": [Block, nn.GRU]}, ValueError, "no module of the model fits"),
        ({"outputs": True}, TypeError, "module classes, name globs or modules"),
        ({"every": 0}, ValueError, "every must be at least 1"),
    ],
)
def test_bad_arguments_leave_nothing_behind(logger, options, error, message):
    model, optimizer = make()
    with pytest.raises(error, match=message):
        logger.watch(**{"model": model, "optimizer": optimizer, "outputs": None} | options)
    assert not optimizer._optimizer_step_pre_hooks


def test_a_scripted_model_has_no_outputs_to_watch(logger, history):
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="none that takes hooks"):
        logger.watch(model, optimizer, outputs="*")
    logger.watch(model, optimizer)
    train(logger, lambda x: model(x).sum(), optimizer, batches(1))
    assert "grad_norm/0.weight" in history()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_step_costs_no_other(memory):
    model, x = nn.Linear(8, 1, bias=False), torch.ones(8)
    optimizer, whole = torch.optim.SGD(model.parameters(), lr=0), []

    def train_step():
        optimizer.zero_grad()
        (loss := model(x * logger.step).sum()).backward()
        optimizer.step()
        logger.log(loss)

    with AsyncLogger(memory) as logger:
        logger.watch(model, optimizer, stats="grad_max", outputs=model)
        for point in each_point(stride=3):
            logger.step += 1
            point.run(train_step)
            torch.set_grad_enabled(True)  # torch's own step may have been left without
            assert torch._C._is_fwd_grad_enabled()
            logger.step += 1
            train_step()
            whole.append(logger.step)
    found = dict(memory.history["grad_max/weight"])
    assert len(whole) > 100 and set(whole) <= set(found)
    assert all(step == value for step, value in found.items())
