"""A watch's values in every kind of training, against a reference. On a GPU, nothing may wait."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from asynclog import AsyncLogger
from support.waits import no_syncs
from support.watching import (
    ALL,
    Block,
    Reference,
    assert_curves,
    batches,
    make,
    plain_training,
    train,
    train_clipped,
)


def run(logger, model, optimizer, reference, data, forward=None, between=lambda: None):
    for step, x in enumerate(data):
        optimizer.zero_grad()
        (loss := (forward or model)(x)).backward()
        reference.before(step)
        between()
        optimizer.step()
        reference.after(step)
        logger.log(loss, step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_every_statistic_at_every_step(real_device, logger, history, dtype):
    model, optimizer = make(real_device)
    data, reference = batches(4, real_device).to(dtype), Reference(model.to(dtype), Block)
    logger.watch(model, optimizer, stats=ALL, outputs=Block)
    with no_syncs(real_device):
        run(logger, model, optimizer, reference, data)
    assert_curves(history(), reference.curves(ALL))


def test_training_is_bit_for_bit_what_it_was(real_device, logger):
    def trained(watch):
        model, optimizer = make(real_device, torch.optim.AdamW)
        model.blocks.append(nn.Dropout())
        watch(model, optimizer, stats=ALL, outputs="*")
        train(logger, model, optimizer, batches(5, real_device), next(firsts))
        return [*model.parameters(), *(p.grad for p in model.parameters()), torch.rand(3)]

    firsts = iter([0, 5])
    assert all(map(torch.equal, trained(lambda *_, **__: None), trained(logger.watch)))


def test_accumulation_covers_all_micro_batches_and_no_evaluation(real_device, logger, history):
    model, optimizer = make(real_device)
    data, reference = batches(3, real_device, size=7), Reference(model, Block)
    logger.watch(model, optimizer, outputs=Block)
    with no_syncs(real_device):
        for step, x in enumerate(data):
            reference.sees_outputs = False
            with torch.no_grad():
                model(100 * x)
            with torch.inference_mode():
                model(100 * x)
            model.eval()(100 * x)
            reference.sees_outputs = model.train()
            optimizer.zero_grad(set_to_none=False)
            for part in x.split(3):
                (loss := model(part)).backward()
                logger.log(loss, step)
            reference.before(step)
            optimizer.step()
    assert_curves(history(), reference.curves())


def test_a_model_that_is_trained_in_evaluation_mode(logger, history):
    model, optimizer = make()
    reference = Reference(model.eval(), Block)
    logger.watch(model, optimizer, outputs=Block)
    run(logger, model, optimizer, reference, batches(2))
    assert_curves(history(), reference.curves())


@pytest.mark.parametrize("measures", [False, True])
def test_gradients_are_taken_before_clipping_unless_measured(
    real_device, logger, history, measures
):
    model, optimizer = make(real_device)
    data, reference = batches(3, real_device), Reference(model)
    watch = logger.watch(model, optimizer, stats=ALL)

    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        if measures:
            watch.measure()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-4)

    with no_syncs(real_device):
        run(logger, model, optimizer, reference, data, between=clip)
    if not measures:
        assert_curves(history(), reference.curves(ALL))
    else:
        assert [x for _, x in history()["grad_norm/total"]] == pytest.approx([1e-3] * 3, rel=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("measure", ["never", "scaled", "unscaled"])
def test_a_grad_scaler_and_the_steps_that_it_skips(real_device, logger, history, fused, measure):
    model, optimizer = make(real_device, partial(torch.optim.AdamW, fused=fused))
    data, reference = batches(5, real_device), Reference(model, Block)
    scaler = torch.amp.GradScaler(real_device, init_scale=256, growth_interval=1)
    watch = logger.watch(model, optimizer, stats=ALL, outputs=Block)
    scale = 256
    for step, x in enumerate(data):
        with no_syncs(real_device if fused and step else "cpu"):  # or the scaler itself waits
            optimizer.zero_grad()
            with torch.autocast(real_device, torch.float16):
                loss = model(x)
            scaler.scale(loss * (1e30 if step in (1, 2) else 1)).backward()
            reference.before(step, scale)
            if measure == "unscaled":
                scaler.unscale_(optimizer)
            if measure != "never":
                watch.measure()
            scaler.step(optimizer)
            scaler.update()
            (reference.skipped if step in (1, 2) else reference.after)(step)
            scale *= 0.5 if step in (1, 2) else 2
            logger.log(loss, step)
    assert scaler.get_scale() == scale
    assert_curves(history(), reference.curves(ALL))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.sparse = nn.Embedding(9, 4), nn.Embedding(9, 4, sparse=True)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.zero, self.total = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(()), False)
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.frozen(self.table(x) + self.sparse(x)) + self.zero).square().mean()


def test_frozen_tied_unused_and_sparse_parameters(real_device, logger, history):
    model = Odd().to(real_device)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    data, reference = torch.randint(5, (3, 8)).to(real_device), Reference(model)
    logger.watch(model, optimizer, stats=ALL)
    run(logger, model, optimizer, reference, data)
    assert_curves(history(), reference.curves(ALL))
    assert "weight_norm/frozen.weight" in history() and "grad_norm/head.weight" not in history()


def test_a_layer_that_is_thawed_later_and_a_lazy_one(logger, history):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.LazyLinear(1))
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.01)
    logger.watch(model, optimizer)
    train(logger, lambda x: model(x).sum(), optimizer, batches(2))
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    train(logger, lambda x: model(x).sum(), optimizer, batches(2), first=2)
    assert [step for step, _ in history()["grad_norm/0.weight"]] == [2, 3]
    assert [step for step, _ in history()["grad_norm/1.weight"]] == [0, 1, 2, 3]


def test_a_model_that_grows_in_the_middle_keeps_its_layers_apart(logger, history):
    (model, optimizer), data = make(), batches(4)
    logger.watch(model, optimizer)
    before = train_clipped(logger, model, optimizer, data[:2]).curves()
    model.blocks[0].scale = nn.Parameter(torch.ones(3))
    optimizer.add_param_group({"params": [model.blocks[0].scale]})
    after = train_clipped(logger, model, optimizer, data[2:], first=2).curves()
    assert_curves(history(), {name: before.get(name, []) + after[name] for name in after})


@pytest.mark.parametrize("measures", [False, True])
def test_several_optimizers_share_a_step_and_a_total(real_device, logger, history, measures):
    model, _ = make(real_device)
    both = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (model.head, model.blocks)]
    data, reference = batches(3, real_device), Reference(model, Block)
    watch = logger.watch(model, both, stats=ALL, outputs=Block)
    with no_syncs(real_device):
        for step, x in enumerate(data):
            model.zero_grad()
            (loss := model(x)).backward()
            reference.before(step)
            if measures:
                watch.measure()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            for optimizer in both:
                optimizer.step()
            reference.after(step)
            logger.log(loss, step)
    assert_curves(history(), reference.curves(ALL))


@pytest.mark.parametrize("apart", [False, True])
def test_two_models_that_take_turns(logger, history, apart):
    (first, its), (second, others) = make(), make(depth=1)
    if apart:
        watches = [logger.watch(first, its), logger.watch(second, others)]
        names = ["grad_norm/head.bias", "grad_norm/Net/head.bias"]
    else:
        watches = 2 * [logger.watch(nn.ModuleDict({"a": first, "b": second}), [its, others])]
        names = ["grad_norm/a.head.bias", "grad_norm/b.head.bias"]
    expected = {name: [] for name in names}
    for step, x in enumerate(batches(4), 1):
        for name, model, optimizer, watch in zip(
            names, (first, second), (its, others), watches, strict=True
        ):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            expected[name].append((step, pytest.approx(model.head.bias.grad.abs().item())))
            watch.measure()
            optimizer.step()
        logger.log(loss, step)
    assert {name: history()[name] for name in names} == expected
    assert ("grad_norm/Net/total" in history()) == apart


@pytest.mark.parametrize("kind", [torch.optim.SGD, partial(torch.optim.LBFGS, max_iter=3)])
def test_a_closure_is_measured_at_its_first_call(logger, history, kind):
    model, optimizer = make(optimizer=kind)
    reference = Reference(model, Block)
    logger.watch(model, optimizer, stats=ALL, outputs=Block)

    def closure():
        optimizer.zero_grad()
        (loss := model(x)).backward()
        if reference.sees_outputs:
            reference.before(step)
        reference.sees_outputs = False
        return loss

    for step, x in enumerate(batches(3)):  # noqa: B007
        reference.sees_outputs = True
        logger.log(optimizer.step(closure) if step else optimizer.step(closure=closure), step)
        reference.after(step)
    assert_curves(history(), reference.curves(ALL))


def test_an_optimizer_whose_step_calls_its_base_class(logger, history):
    class Nested(torch.optim.SGD):
        def step(self):
            super().step()

    make()  # torch now runs the hooks around both classes' methods
    model, optimizer = make(optimizer=Nested)
    reference = Reference(model)
    logger.watch(model, optimizer, stats=ALL)
    run(logger, model, optimizer, reference, batches(3))
    assert_curves(history(), reference.curves(ALL))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_does_not_count(real_device, logger, history, reentrant):
    data = batches(3, real_device).requires_grad_()
    model, optimizer = make(real_device, run=partial(checkpoint, use_reentrant=reentrant))
    logger.watch(model, optimizer, outputs=[Block, nn.Linear])
    with no_syncs(real_device):
        train(logger, model, optimizer, data.detach().requires_grad_().clone().unbind())
    assert_curves(history(), plain_training(data.detach(), (Block, nn.Linear)).curves())


def test_forward_mode_and_a_transform_whose_input_passes_through(real_device, logger, history):
    model = nn.Sequential(nn.Dropout(0), nn.Linear(8, 1)).to(real_device)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.ones(8, device=real_device)
    logger.watch(model, optimizer, outputs="0")
    parameters = dict(model.named_parameters())
    for logger.step in range(2):
        found = torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(parameters)
        assert torch.equal(found["1.weight"][0], x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
        assert torch.allclose(tangent, model[1].weight.sum())
        optimizer.step()
    assert history()["output_max/0"] == [(0, 1), (1, 1)]


def test_selective_checkpointing_is_not_handed_our_results(logger):
    def gradients(watch):
        model, optimizer = make(run=partial(checkpoint, use_reentrant=False, context_fn=saving))
        for block in model.double().blocks:
            block.down.register_forward_pre_hook(lambda _, x: x[0] / x[0].max())
        watch(model, optimizer, outputs="*")
        train(logger, model, optimizer, batches(1).double())
        return [parameter.grad for parameter in model.parameters()]

    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.max.default])
    assert all(map(torch.equal, gradients(lambda *_, **__: None), gradients(logger.watch)))


@pytest.mark.cuda
def test_modules_that_run_on_several_streams(logger, history):
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]).cuda()
    optimizer, side = torch.optim.SGD(model.parameters()), torch.cuda.Stream()
    reference, data = Reference(model, nn.Linear), batches(3, "cuda")
    logger.watch(model, optimizer, outputs=nn.Linear)

    def forward(x):
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(10**8)
        late = model[0](x)
        with torch.cuda.stream(side):
            early = model[1](x)
        torch.cuda.current_stream().wait_stream(side)
        return (early + late).sum()

    run(logger, model, optimizer, reference, data, forward)
    assert_curves(history(), reference.curves())


def test_a_new_watch_of_the_same_parameters_takes_the_old_ones_place(logger, history):
    model, _ = make()
    for first in (0, 2, 4):
        logger.watch(model, optimizer := torch.optim.SGD(model.parameters()))
        train(logger, model, optimizer, batches(2), first)
    assert [step for step, _ in history()["grad_norm/total"]] == list(range(6))


def test_only_every_third_step(logger, history):
    model, optimizer = make()
    reference = Reference(model, Block)
    logger.watch(model, optimizer, outputs=Block, every=3)
    run(logger, model, optimizer, reference, batches(8))
    assert_curves(history(), {name: x[::3] for name, x in reference.curves().items()})


def test_5000_parameters(real_device, memory):
    model = nn.ParameterList(torch.full((3,), float(x), device=real_device) for x in range(5_000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=True)
    with AsyncLogger(memory) as logger, logger.watch(model, optimizer, stats=ALL[:5]):
        for parameter in model:
            parameter.grad = 2 * parameter.detach()
        with no_syncs(real_device):
            optimizer.step()
    assert len(memory.history) == 25_001
    assert all(memory.history[f"grad_max/{x}"] == [(0, 2 * x)] for x in range(5_000))
