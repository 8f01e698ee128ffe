"""What `log` accepts, on every capture path, and what it refuses."""

import enum
import fractions
import math
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from asynclog import AsyncLogger, AsyncLogWarning, NonFiniteError, limits
from asynclog.capture import snapshots
from asynclog.device.ring import DTYPES
from asynclog.device.torch_private import tensor_guard
from support.waiting import eventually


class Tagged(torch.Tensor):
    pass


def test_the_value_is_the_one_at_the_call(device, logger, history):
    value = torch.tensor(8.0, device=device)
    logger.log(value, 0)
    value /= 4
    logger.log(value, 1)
    value.zero_()
    for step in range(2, 50):
        logger.log(torch.full((), float(step), device=device), step)  # freed at once, and reused
    assert history()["loss"] == [(0, 8.0), (1, 2.0), *((step, step) for step in range(2, 50))]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_at_every_alignment(device, logger, history, dtype):
    raw = torch.randint(256, (19 * dtype.itemsize,), generator=torch.Generator().manual_seed(0))
    host = (raw % 2 if dtype is torch.bool else raw % 124).to(torch.uint8).view(dtype)
    on_device = host.to(device)
    for step in range(len(host)):
        logger.log(on_device[step], step)
    points = history()["loss"]
    assert points == list(enumerate(host.tolist()))
    assert {type(value) for _, value in points} == {float if dtype.is_floating_point else int}


def test_extreme_integers_stay_exact(device, logger, history):
    values = {
        "tokens": torch.tensor(16_777_217, device=device),
        "lowest": torch.tensor(-(2**63), device=device),
        "odd": torch.tensor(2**63 - 1, device=device),
        "unsigned": torch.tensor(2**64 - 1, dtype=torch.uint64).to(device),
        "negative": torch.tensor(-3, dtype=torch.int8, device=device),
        "python": 10**30 + 1,
        "numpy": np.uint64(2**64 - 1),
    }
    logger.log(values, 0)
    expected = {k: [(0, v.item() if hasattr(v, "item") else v)] for k, v in values.items()}
    assert history() == expected


def test_all_kinds_mixed_in_one_mapping(device, logger, history):
    def make():
        grid = torch.arange(12.0, device=device).view(3, 4)
        return {
            "empty_shape": torch.tensor(1.0, device=device),
            "one": torch.tensor([2], device=device),
            "one_by_one": torch.tensor([[3.0]], device=device, dtype=torch.bfloat16),
            "view": grid.t()[0, 1:2],
            "parameter": torch.nn.Parameter(torch.tensor(5.0, device=device)),
            "subclass": torch.tensor(6.0, device=device).as_subclass(Tagged),
            "cpu": torch.tensor(7.0, dtype=torch.float64),
            "numpy": np.float32(8),
            "array": np.array([9]),
            "negated": torch.tensor(-10j, device=device).conj().imag,
            "nested": MappingProxyType({"deep": {"fraction": fractions.Fraction(11)}}),
            "enum": enum.IntEnum("Level", {"HIGH": 12}).HIGH,
            "expanded": torch.tensor(13.0, device=device).expand(5)[3],
        }

    for step in range(3):
        logger.log(make(), step)
    names = [name if name != "nested" else "nested/deep/fraction" for name in make()]
    assert history() == {n: [(s, v) for s in range(3)] for v, n in enumerate(names, 1)}


@pytest.mark.parametrize("others", [0, 8])
def test_tensors_that_only_look_like_those_of_an_earlier_call(device, logger, history, others):
    def log(value, step):
        beside = {str(index): torch.ones((), device=device) for index in range(others)}
        logger.log({**beside, "loss": torch.tensor(9.0, device=device)}, step, weight=0)
        logger.log({**beside, "loss": value}, step)

    log(torch.tensor(1.0, device=device), 0)
    log(torch.tensor(2j, device=device).conj().imag, 1)
    log(torch._efficientzerotensor((), device=device), 2)
    log(torch.tensor(3, device=device), 3)
    log(torch.tensor(4.0), 4)
    log(5, 5)
    whole = torch.ones(100, device=device)
    view = whole[50]
    whole.untyped_storage().resize_(0)
    for bad in (
        view,
        torch.ones(1).to(device).to_sparse(),
    ):
        with pytest.raises((TypeError, ValueError), match="'loss'"):
            log(bad, 6)
    assert history()["loss"] == [(0, 1), (1, -2), (2, 0), (3, 3), (4, 4), (5, 5)]


def test_the_compilers_guard_is_there_and_strict():
    alike = tensor_guard([torch.ones(())])
    assert alike(torch.zeros(()))
    for other in (torch.tensor(1j).conj().imag, torch.ones(2), torch.tensor(1), 1.0):
        assert not alike(other)


def test_the_guard_follows_calls_that_are_unlike_the_first(fake_device, memory, monkeypatch):
    monkeypatch.setenv("ASYNCLOG_EXTENSION", "0")
    checked, check = [], snapshots._DeviceTensors._check_each
    monkeypatch.setattr(
        snapshots._DeviceTensors, "_check_each", lambda *given: checked.append(1) or check(*given)
    )
    fake_device.resume()
    with AsyncLogger(memory) as logger:
        for step in range(200):
            loss = torch.tensor(float(step), requires_grad=step > 0)
            logger.log({"loss": loss, "other": torch.ones(())}, step)
        assert len(checked) == snapshots._MISSES_PER_GUARD
        logger.log({"loss": torch._neg_view(loss), "other": torch.ones(())}, 200)
    assert memory.history["loss"] == [*((step, step) for step in range(200)), (200, -199)]


def test_a_subclass_with_no_memory_of_its_own(device, logger, history):
    logger.log(TwoTensor(*(torch.full((), 3.0, device=device) for _ in range(2))), 0)
    assert history() == {"loss": [(0, 3)]}


@pytest.mark.parametrize("count", [1, 2, 5, 65, 501, 1200])
def test_vectors_and_large_mappings(device, logger, history, count):
    names = [f"m{index}" for index in range(count)]
    strided = torch.arange(2.0 * count, device=device)[::2]
    logger.log(strided, 0, name=names, weight=torch.tensor(2, device=device))
    logger.log(dict(zip(names, strided + 1, strict=True)), 1)
    logger.log(np.arange(count), 2, name=tuple(names))
    assert history() == {n: [(0, 2 * i), (1, 2 * i + 1), (2, i)] for i, n in enumerate(names)}


def test_a_name_is_a_prefix_for_a_mapping(logger, history):
    logger.log({"a": 1, "b": {"c": 2}}, 0, name="train")
    logger.log({}, 0)
    assert history() == {"train/a": [(0, 1)], "train/b/c": [(0, 2)]}


def test_sums_are_exact(device, memory):
    with AsyncLogger(memory, reduce={"*": "sum"}) as logger, logger.epoch(0) as epoch:
        one = torch.ones((), dtype=torch.bfloat16, device=device)
        for _ in range(1000):
            epoch.add({"ones": one, "flops": 2**60 + 1})
    assert epoch.summary() == {"ones": 1000, "flops": 1000 * (2**60 + 1)}


def test_weighted_means(device, logger, history):
    with logger.epoch(0) as epoch:
        for mean, weight in [(0.7, 256), (0.8, 256), (0.9, 10), (math.nan, 0)]:
            value = torch.tensor(mean, dtype=torch.float64, device=device)
            epoch.add(value, name="number", weight=weight)
            epoch.add(value, name="tensor", weight=torch.tensor(weight, device=device))
        logger.log(1.0, 0, name="weightless", weight=0)
    assert epoch.summary() == pytest.approx({"number": 0.75287, "tensor": 0.75287}, abs=1e-5)
    assert history().keys() == {"epoch/number", "epoch/tensor"}


def test_logging_in_inference_mode_and_after(device, memory):
    with torch.inference_mode():
        logger = AsyncLogger(memory)
        logger.log(torch.ones((), device=device), 0)
    logger.log(torch.ones((), device=device), 1)
    assert logger.close()
    assert memory.history["loss"] == [(0, 1), (1, 1)]


def test_non_finite_values_are_written_and_reported_once(device, logger, history):
    with pytest.warns(AsyncLogWarning) as caught:
        for step, value in enumerate([1.0, math.nan, math.inf]):
            logger.log(torch.tensor(value, device=device), step)
            points = history()["loss"]
    assert [str(each.message) for each in caught] == ["asynclog: 'loss' is nan at step 1"]
    assert str(points) == "[(0, 1.0), (1, nan), (2, inf)]"


def test_on_nonfinite_raises_at_a_later_call_that_still_counts(memory):
    logger = AsyncLogger(memory, on_nonfinite="raise")
    logger.log(math.inf, 7)
    eventually(lambda: logger.latest)
    with pytest.raises(NonFiniteError, match="'loss' is inf at step 7"):
        logger.log(1.0, 8)
    logger.log(-math.inf, 8, name="other")
    with pytest.raises(NonFiniteError, match="'other'"):
        logger.close()
    assert memory.history == {"loss": [(7, math.inf), (8, 1.0)], "other": [(8, -math.inf)]}


def test_on_nonfinite_as_a_callable_or_ignored():
    seen = []
    for policy in (lambda *case: seen.append(case), "ignore"):
        with AsyncLogger(None, on_nonfinite=policy) as logger, logger.epoch(0) as epoch:
            logger.log({"a": math.inf, "b": 1}, 3)
            epoch.add(-math.inf, name="c")
            logger.log({"a": math.inf, "b": 10**400}, 4)
    assert seen == [("a", 3, math.inf), ("c", 3, -math.inf), ("b", 4, math.inf)]


@pytest.mark.parametrize(
    "step", [np.int32(5), np.uint64(2**40), torch.tensor(7), torch.tensor([7]), 2**63 - 1, 3.0]
)
def test_steps_as_people_hold_them(logger, history, step):
    logger.log(1, step)
    assert history()["loss"] == [(int(step), 1)]
    assert type(logger.step) is int


def fake_tensor():
    with FakeTensorMode():
        return torch.ones(())


def containing_itself():
    mapping = {}
    mapping.update(a=mapping, b=mapping)
    return mapping


def doubling(depth):
    return dict.fromkeys("abcdefgh", doubling(depth - 1)) if depth else {}


MISTAKES = {
    "complex": (torch.tensor(1j), "complex.*abs"),
    "python complex": (1j, "type complex"),
    "sparse": (torch.ones(1).to_sparse(), "sparse.*to_dense"),
    "meta": (torch.ones((), device="meta"), "meta"),
    "fake": (fake_tensor(), "fake"),
    "frame": (pd.DataFrame({"a": [1]}), "DataFrame.*pass a number"),
    "complex vector": (np.array([1j, 2j]), "real numbers"),
    "set": ({1.0}, "type set.*pass a number"),
    "itself": (containing_itself(), "contains itself"),
    "endless": (doubling(14), "more than 10,000 values"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_bad_value_names_metric_and_fix_and_records_nothing(logger, history, case):
    value, fix = MISTAKES[case]
    logger.log({"good": 1, "bad": torch.tensor(1.0)}, 0)
    with pytest.raises((TypeError, ValueError), match=f"'bad.*{fix}") as caught:
        logger.log({"good": 2, "bad": value}, 5)
    assert caught.value.__context__ is None
    assert logger.step == 0
    logger.log({"good": 3}, 1)
    assert history() == {"good": [(0, 1), (1, 3)], "bad": [(0, 1.0)]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": -1}, "step of 'loss' must be between"),
        ({"step": 2**63}, "step of 'loss' must be between"),
        ({"step": 1.5}, "must be an integer"),
        ({"step": True}, "must be an integer"),
        ({"step": "3"}, "must be an integer"),
        ({"step": torch.ones(2, dtype=torch.long)}, "must be an integer"),
        ({"step": torch.ones((), device="meta")}, "would wait"),
        ({"name": ""}, "empty"),
        ({"name": 3}, "must be a string"),
        ({"name": {}}, "must be a string"),
        ({"name": "\ud800"}, "Unicode"),
        ({"name": "x" * 1001}, "limit is 1,000"),
        ({"name": ["a", "b"]}, "need a vector"),
        ({"value": torch.ones(2), "name": ["a", "a"]}, "repeat"),
        ({"value": {"a/b": 1, "a": {"b": 2}}}, "'a/b' appears twice"),
        ({"value": {None: 1}}, "must be a string"),
        ({"value": {1: 1, "1": 2}}, "'1' appears twice"),
        ({"value": {"a": torch.ones(2), "a/1": "text"}}, "'a/1' appears twice"),
        ({"value": torch.ones(3)}, "has 3 elements.*mean"),
        ({"value": np.ones((2, 2))}, "has 4 elements"),
        ({"value": None}, "NoneType.*leave out"),
        ({"value": "0.5"}, "logger.text"),
        ({"value": [1.0]}, "list"),
        ({"value": dict.fromkeys(map(str, range(10_001)), 1)}, "more than 10,000 values"),
        ({"weight": -1}, "weight of 'loss'.*not negative"),
        ({"weight": math.nan}, "weight of 'loss'.*finite"),
        ({"weight": None}, "weight of 'loss'"),
    ],
)
def test_other_mistakes(logger, history, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        logger.log(**{"value": 1.0, **arguments})
    assert history() == {}


def test_a_new_name_at_every_step_meets_a_limit(logger, history):
    for step in range(0, limits.MAX_NAMES, 255):
        logger.log({f"loss_{step + index}": 1 for index in range(255)}, step)
    with pytest.raises(ValueError, match="limit of 65,535 names"):
        logger.log({"loss_0": 5, "another": 1}, limits.MAX_NAMES)
    logger.log(2, limits.MAX_NAMES, name="loss_0")
    assert history()["loss_0"] == [(0, 1), (limits.MAX_NAMES, 2)]


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 1.5},
        {"reduce": {"loss": "median"}},
        {"reduce": "sum"},
        {"resume_step": -1},
        {"on_nonfinite": "stop"},
        {"distributed": "yes"},
        {"rank_timeout": 0},
    ],
)
def test_a_bad_option_is_named_before_anything_is_opened(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AsyncLogger("run", **options)
    assert not list(tmp_path.iterdir())
