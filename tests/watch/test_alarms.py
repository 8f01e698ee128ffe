"""Where a NaN began, spikes, and the heat map that shows both."""

import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from asynclog import AsyncLogger, AsyncLogWarning, NonFiniteError
from asynclog.watch import heatmap, observer
from support.waiting import eventually
from support.waits import no_syncs
from support.watching import ALL, Block, Reference, assert_curves, batches, make, train


@pytest.fixture
def alarms():
    return []


@pytest.fixture
def logger(memory, alarms):
    def note(name, step, value):
        if name != "loss":
            alarms.append((name, step, str(value)))

    with AsyncLogger(memory, on_nonfinite=note) as logger:
        yield logger


def spoil(module, at, factor=math.nan, backward=False):
    """From that call on, its output is multiplied by the factor, or else that output's gradient."""
    calls = iter(range(10**6))

    def hook(_, __, output):
        if torch._C._current_graph_task_id() == -1:
            hook.is_on = next(calls) >= at
        if hook.is_on and backward:
            output.register_hook(lambda gradient: gradient * factor)
        return output * factor if hook.is_on and not backward else None

    module.register_forward_hook(hook)


@pytest.mark.parametrize("factor", [math.nan, math.inf])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_first_bad_output_is_named_once(real_device, logger, alarms, factor, reentrant):
    run = None if reentrant is None else partial(checkpoint, use_reentrant=reentrant)
    model, optimizer = make(real_device, run=run)
    data = [x.requires_grad_() for x in batches(5, real_device).clone().unbind()]
    spoil(model.blocks[1].up, at=2, factor=factor)
    logger.watch(model, optimizer, outputs="*")
    with no_syncs(real_device):
        train(logger, model, optimizer, data, first=1)
    logger.flush()
    assert alarms == [("output_rms/blocks.1.up", 3, str(factor))]


def test_a_module_that_is_called_twice_is_not_blamed_for_its_input(logger, alarms):
    shared = nn.Tanh()
    model = nn.Sequential(shared, nn.Linear(8, 8), shared)
    optimizer = torch.optim.SGD(model.parameters())
    spoil(model[1], at=0)
    logger.watch(model, optimizer, outputs="*")
    train(logger, lambda x: model(x).sum(), optimizer, batches(1))
    logger.flush()
    assert alarms == [("output_rms/1", 0, "nan")]


@pytest.mark.parametrize("layer", ["head", "blocks.2.down", "blocks.1.up", "blocks.0.down"])
def test_else_the_bad_gradient_nearest_to_the_loss(real_device, logger, alarms, layer):
    model, optimizer = make(real_device)
    spoil(model.get_submodule(layer), at=2, backward=True)
    logger.watch(model, optimizer, outputs=Block)
    train(logger, model, optimizer, batches(4, real_device))
    logger.flush()
    [(name, step, _)] = alarms
    assert (name.rpartition(".")[0], step) == (f"grad_norm/{layer}", 2)


def test_a_weight_that_was_bad_comes_before_its_gradients(logger, alarms):
    model, optimizer = make()
    logger.watch(model, optimizer)
    model.blocks[1].up.weight.data[0, 0] = math.inf
    train(logger, model, optimizer, batches(2))
    logger.flush()
    assert alarms == [("weight_norm/blocks.1.up.weight", 0, "inf")]


@pytest.mark.parametrize(
    ("in_weight", "in_bias"),
    [
        ([math.nan, 0], 1),
        ([-math.inf, 0], 1),
        ([math.inf, math.nan], math.nan),
        ([math.inf, 1], math.nan),
    ],
)
def test_nan_and_inf_are_charted_as_torch_gives_them(
    real_device, logger, history, in_weight, in_bias
):
    model, optimizer = make(real_device)
    reference = Reference(model, Block)
    logger.watch(model, optimizer, stats=ALL, outputs=Block)
    factors = torch.tensor([*in_weight, *[1] * 6], device=real_device)
    model.head.weight.register_hook(lambda gradient: gradient * factors)
    model.head.bias.register_hook(lambda gradient: gradient * in_bias)
    for logger.step, x in enumerate(batches(3, real_device)):  # from the second on, all is NaN
        optimizer.zero_grad()
        model(x).backward()
        reference.before(logger.step)
        optimizer.step()
        reference.after(logger.step)
    assert_curves(history(), reference.curves(ALL))
    assert not any(math.isfinite(x) for _, x in history()["grad_norm/total"])


def test_the_error_tells_where_it_began_before_the_loss_does(memory, monkeypatch):
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 100)
    model, optimizer = make()
    spoil(model.blocks[1], at=1)
    message = (
        r"the output of 'blocks.1' contains nan at step 1, which is where it began "
        r"\(32 of its 32 elements\)"
    )
    with (
        pytest.warns(AsyncLogWarning, match="'loss' is nan at step 1"),
        pytest.raises(NonFiniteError, match=message),
        AsyncLogger(memory, on_nonfinite="raise") as logger,
    ):
        logger.watch(model, optimizer, outputs=Block)
        train(logger, model, optimizer, batches(3))
    [(step, text)] = memory.media["watch/nonfinite"]
    assert step == 1 and "'blocks.1'" in text.text


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("stats", ["grad_norm", ALL])
def test_only_torch_ops_on_a_device_leave_the_bad_elements_uncounted(
    device, memory, stats, bad, request
):
    model = torch.nn.ParameterDict({"w": torch.ones(9, device=device)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    count = "2" if request.node.callspec.params["device"] in ("cpu", "kernel") else "at least 1"
    with (
        pytest.warns(AsyncLogWarning, match=rf"'w' contains {bad} .*\({count} of its 9 elements"),
        AsyncLogger(memory) as logger,
    ):
        logger.watch(model, optimizer, stats=stats)
        model["w"].backward(torch.tensor([bad, 0, 0, 0, bad, 1, 2, 3, 4], device=device))
        optimizer.step()
    assert str(memory.history["grad_norm/w"]) == f"[(0, {bad})]"
    assert stats != ALL or memory.history["grad_zeros/w"] == [(0, pytest.approx(1 / 3))]


def test_a_loop_that_stops_at_a_bad_loss_still_learns_where_it_began(memory):
    model, optimizer = make()
    spoil(model.blocks[2], at=2)
    with (
        pytest.warns(AsyncLogWarning, match="output of 'blocks.2' contains nan at step 2"),
        pytest.raises(ArithmeticError),
        AsyncLogger(memory) as logger,
    ):
        logger.watch(model, optimizer, outputs=Block)
        train(logger, model, optimizer, batches(2))
        if model(batches(1)[0]).isnan():
            raise ArithmeticError
    assert len(memory.history["output_rms/blocks.0"]) == 2


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_what_no_scale_can_fix_is_an_alarm(real_device, logger, alarms, fused, backward):
    model, optimizer = make(real_device, partial(torch.optim.SGD, fused=fused))
    scaler = torch.amp.GradScaler(real_device, init_scale=1, backoff_factor=1 / 16)
    spoil(model.blocks[0].up, at=1, backward=backward)
    logger.watch(model, optimizer, outputs="*.up")
    for step, x in enumerate(batches(6, real_device)):
        optimizer.zero_grad()
        scaler.scale(loss := model(x)).backward()
        scaler.step(optimizer)
        scaler.update()
        logger.log(loss, step)
    logger.flush()
    [(name, step, _)] = alarms
    assert "/blocks.0.up" in name and step == (4 if backward else 1)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_batch_that_the_loop_skips_keeps_its_outputs(logger, history, alarms, is_fixed):
    (model, optimizer), data = make(), batches(4)
    data[2, 0, 0] = math.nan
    reference = Reference(model, Block)
    logger.watch(model, optimizer, outputs=Block)
    for step, x in enumerate(data):
        logger.step = step if is_fixed else None
        optimizer.zero_grad()
        logger.log(loss := model(x), step)
        if loss.isfinite():
            loss.backward()
        reference.before(step)
        if loss.isfinite():
            optimizer.step()
    assert_curves({k: v for k, v in history().items() if "output" in k}, reference.curves(()))
    assert [step for step, _ in history()["grad_norm/total"]] == [0, 1, 3]
    assert alarms == [("output_rms/blocks.0", 2, "nan")]


@pytest.mark.parametrize("tests_first", [False, True])
def test_a_skipped_batch_has_the_step_that_was_set_even_if_gradients_are_left(
    real_device, logger, history, alarms, tests_first
):
    (model, optimizer), data = make(real_device), batches(4, real_device)
    data[2, 0, 0] = math.nan
    reference = Reference(model, Block)
    logger.watch(model, optimizer, outputs=Block)
    for step, x in enumerate(data):
        logger.step = step
        loss = model(x)
        if loss.isfinite() or not tests_first:
            optimizer.zero_grad()
            loss.backward()
        reference.before(step)
        if loss.isfinite():
            optimizer.step()
    assert_curves({k: v for k, v in history().items() if "output" in k}, reference.curves(()))
    assert alarms == [("output_rms/blocks.0", 2, "nan")]


def test_micro_batches_with_steps_of_their_own_have_their_outputs_there(logger, history):
    model, optimizer = make()
    reference = Reference(model, Block)
    logger.watch(model, optimizer, outputs=Block)
    for step, x in enumerate(batches(4)):
        logger.step = step
        model(x).backward()
        reference.before(step)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_curves({k: v for k, v in history().items() if "output" in k}, reference.curves(()))
    assert [step for step, _ in history()["grad_norm/total"]] == [1, 3]


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("scale", [1, 1024])
def test_a_step_that_is_measured_and_then_skipped(logger, history, alarms, set_to_none, scale):
    (model, optimizer), data = make(), batches(4)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale > 1)
    data[2] *= 100 if scale > 1 else math.nan
    reference, watch = Reference(model), logger.watch(model, optimizer)
    for step, x in enumerate(data):
        optimizer.zero_grad(set_to_none)
        scaler.scale(loss := model(x)).backward()
        scaler.unscale_(optimizer)
        watch.measure()
        reference.before(step)
        if step != 2:
            scaler.step(optimizer)
        scaler.update()
        logger.log(loss, step)
    assert_curves(history(), reference.curves())
    assert [step for _, step, _ in alarms] == ([] if scale > 1 else [2])


def test_gradients_of_an_unknown_scale_make_no_point(logger, history):
    model, optimizer = make()
    scaler, watch = torch.amp.GradScaler("cpu", init_scale=64), logger.watch(model, optimizer)
    for is_last in (False, True):
        scaler.scale(model(batches(1)[0])).backward()
        watch.measure()
        if not is_last:
            scaler.step(optimizer)
            scaler.update()
    watch.close()
    assert len(history()["grad_norm/total"]) == 1


def test_the_infinities_of_a_mask_do_not_use_up_the_alarm(logger, alarms):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.Threshold(0, -math.inf), nn.Sigmoid(), nn.Linear(8, 1)
    )
    optimizer = torch.optim.SGD(model.parameters())
    spoil(model[3], at=3)
    logger.watch(model, optimizer, outputs="*")
    train(logger, lambda x: model(x).sum(), optimizer, batches(6))
    logger.flush()
    assert alarms == [("output_rms/1", 0, "inf"), ("output_rms/3", 3, "nan")]


def by_hand(logger, gradients, watch=None):
    """Steps with these gradients: a row for each step, and a column for each layer."""
    model = nn.ParameterDict({f"p{x}": torch.ones(()) for x in range(len(gradients[0]))})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    watch = logger.watch(model, optimizer, stats="grad_norm")
    for logger.step, row in enumerate(torch.tensor(np.array(gradients), dtype=torch.float32)):
        for at, gradient in enumerate(row):
            model[f"p{at}"].grad = gradient
        optimizer.step()
    return watch


def test_a_spike_has_its_step_its_factor_and_its_layers(logger, memory):
    gradients = np.tile([3.0, 4.0, 0.001, 0.001], (60, 1))
    gradients[20] = 3, 4, 30, 40
    gradients[40:, 0] = 200  # a lasting rise is one spike
    watch = by_hand(logger, gradients)
    logger.flush()
    assert watch.spikes == [
        (20, pytest.approx(math.hypot(1, 10)), ("p3", "p2")),
        (40, pytest.approx(40.008), ("p0",)),
    ]
    assert [(step, text.text) for step, text in memory.media["watch/spikes"]] == [
        (20, "step 20: the gradient's norm is 10 times its recent median, from p3, p2"),
        (40, "step 40: the gradient's norm is 40 times its recent median, from p0"),
    ]


@pytest.mark.parametrize("noise", [0, 0.2, 1])
def test_noise_and_a_trend_are_no_spikes(logger, noise):
    logarithms = np.random.default_rng(0).normal(0, noise, (500, 1)) + np.arange(500)[:, None] / 100
    watch = by_hand(logger, np.exp(logarithms))
    logger.flush()
    assert watch.spikes == []


def cell_colours(picture, layers, steps):
    """At the middle of each cell. The plot is the lowest block of the colour for 1 x, or of any."""
    pixels = np.asarray(picture)
    left = pixels.shape[1] - heatmap._PLOT_WIDTH - 3 * heatmap._MARGIN
    height = pixels.shape[0] - heatmap._TOP - heatmap._BOTTOM
    rows = heatmap._TOP + ((np.arange(layers) + 0.5) * height / layers).astype(int)
    columns = left + ((np.arange(steps) + 0.5) * heatmap._PLOT_WIDTH / steps).astype(int)
    return pixels[rows][:, columns]


def test_the_heat_map_shows_each_layer_against_its_own_median(logger, memory):
    gradients = np.tile([1e-6, 1.0, 1e6, 0], (10, 1))
    gradients[3, 0], gradients[5, 2], gradients[8, 1] = 1e-4, 1e4, math.nan
    watch = by_hand(logger, gradients)
    expected = np.full((4, 10, 3), heatmap._STOPS[0])
    expected[0, 3], expected[2, 5] = heatmap._STOPS[2], heatmap._STOPS[-2]
    expected[1, 8] = heatmap._NONFINITE
    picture = watch.heatmap("grad_norm")
    assert abs(cell_colours(picture, 4, 10) - expected).max() <= 1
    assert (np.asarray(picture) == heatmap._ORIGIN).all(axis=2).any()
    assert "heatmap/grad_norm" not in memory.media
    watch.close()
    logger.flush()
    [(step, logged)] = memory.media["heatmap/grad_norm"]
    assert step == 9 and np.array_equal(logged.pixels, picture)
    assert np.array_equal(watch.heatmap(), picture)
    with pytest.raises(ValueError, match="'grad_max' is not watched: use one of grad_norm"):
        watch.heatmap("grad_max")


def test_a_long_run_of_many_layers_keeps_its_one_spike(logger, monkeypatch):
    monkeypatch.setattr(heatmap, "_MOST_BINS", 4)
    monkeypatch.setattr(heatmap, "_MOST_ROWS", 3)
    gradients = np.ones((32, 6))
    gradients[9, 3] = 100
    colours = cell_colours(by_hand(logger, gradients).heatmap(), 3, 4)
    assert np.argwhere((colours == heatmap._STOPS[2]).all(axis=2)).tolist() == [[1, 1]]


def test_it_is_logged_now_and_then_and_at_the_end(memory, monkeypatch):
    monkeypatch.setattr(observer, "_FIRST_PICTURE_S", 0)
    model, optimizer = make()
    model.add_module("ünï\n中" * 30, model.blocks.pop(0))
    with AsyncLogger(memory) as logger, warnings.catch_warnings():
        assert logger.watch(model, optimizer, outputs="blocks.?").heatmap().size
        train(logger, model, optimizer, batches(3))
        eventually(lambda: "heatmap/output_rms" in memory.media)
        train(logger, model, optimizer, batches(3), first=3)
    for name in ("heatmap/grad_norm", "heatmap/output_rms"):
        first, last = (step for step, _ in memory.media[name])
        assert first < 3 and last == 5


def test_a_weight_that_slowly_diverges_shows_in_a_map_of_its_own(memory):
    model = nn.ParameterList([torch.ones(()), torch.ones(())])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with AsyncLogger(memory) as logger:
        logger.watch(model, optimizer)
        for logger.step in range(5):  # a steady gradient takes one weight from 1 to 5
            optimizer.zero_grad()
            (1e-6 * model[0] - model[1]).backward()
            optimizer.step()
    gradients, weights = (
        cell_colours(memory.media[f"heatmap/{name}_norm"][0][1].pixels, 2, 5).astype(int)
        for name in ("grad", "weight")
    )
    assert abs(gradients - heatmap._STOPS[0]).max() <= 1
    assert abs(weights[0] - heatmap._STOPS[0]).max() <= 1
    assert weights[1, 0, 0] < heatmap._STOPS[-1][0] and weights[1, 4, 2] < 130  # blue, then orange


def test_a_nan_hides_no_later_spike(logger):
    gradients = np.ones((20, 2))
    gradients[8, 0], gradients[9, 1], gradients[12, 1] = math.nan, math.inf, 100
    watch = by_hand(logger, gradients)
    is_black = (cell_colours(watch.heatmap(), 2, 20) == heatmap._NONFINITE).all(axis=2)
    assert np.argwhere(is_black).tolist() == [[0, 8], [1, 9]]
    assert [(x.step, x.layers) for x in watch.spikes] == [(12, ("p1",))]
