"""A call of a known form takes the short way, and gives just what the full check would."""

import gc
import os
import shutil
import sys
import threading
import warnings
import weakref
from collections import OrderedDict, UserDict, defaultdict
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asynclog import AsyncLogger, AsyncLogWarning, SummaryWriter
from asynclog.capture import extension, plan_cache, recorder
from asynclog.device import devices
from asynclog.device.torch_private import DLPACK_TABLE
from asynclog.sinks import Memory
from support import tensorboard
from support.device import FakeDevice
from support.interrupts import each_point

needs_extension = pytest.mark.skipif(not extension.is_in_use(), reason="needs the extension")


def mixed(x):
    numbers = {"float": float(x.ndim), "int": 1, "bool": True, "numpy": np.float32(2)}
    return {"a": x, "long": x.long(), "half": x.bfloat16(), "cpu": torch.ones(1), **numbers}


# Each takes a tensor, and gives the arguments of a call and a name that then has its value.
FORMS = {
    "bare": lambda x: ({"value": x}, "loss"),
    "named": lambda x: ({"value": x, "name": "a"}, "a"),
    "with a graph": lambda x: ({"value": x.requires_grad_() * 1}, "loss"),
    "parameter": lambda x: ({"value": torch.nn.Parameter(x)}, "loss"),
    "many": lambda x: ({"value": {str(index): x + 0 for index in range(32)}}, "31"),
    "mixed": lambda x: ({"value": mixed(x)}, "long"),
    "nested": lambda x: ({"value": {"a": {"b": {"c": x}, "d": 1.0}, "e": x}}, "a/b/c"),
    "ordered": lambda x: ({"value": OrderedDict(a=x, b=1), "name": "p"}, "p/a"),
    "proxy": lambda x: ({"value": MappingProxyType({"a": UserDict(b=x)})}, "a/b"),
    "vector": lambda x: ({"value": x.repeat(3), "name": ["a", "b", "c"]}, "c"),
    "vector in a mapping": lambda x: ({"value": {"a": x.repeat(2, 2), "b": x}}, "a/1/1"),
    "number weight": lambda x: ({"value": x, "weight": 2.5}, "loss"),
    "tensor weight": lambda x: ({"value": x, "weight": x + 1}, "loss"),
}


@pytest.fixture
def long_ways(monkeypatch):
    """Lists the calls that take a longer way than they might: Python's, or else the full check."""
    owner, name = (recorder.Recorder, "_record") if extension.is_in_use() else (recorder, "flatten")
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or function(*given))
    return calls


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_extension_was_built():
    is_wanted = DLPACK_TABLE is not None and os.environ.get("ASYNCLOG_EXTENSION") != "0"
    assert extension.is_in_use() == is_wanted


def test_a_build_of_another_version_is_not_used(monkeypatch):
    monkeypatch.setattr(extension, "_VERSION", extension._VERSION + 1)
    assert extension.module.__wrapped__() is None


@pytest.mark.parametrize("form", FORMS)
def test_the_short_way(device, long_ways, logger, history, form):
    steps = range(20)
    with logger.epoch(0) as epoch:
        for step in steps:
            arguments, name = FORMS[form](torch.tensor(float(step), device=device))
            logger.log(step=step, **arguments)
            epoch.add(**arguments)
    assert history()[name] == [(step, step) for step in steps]
    weights = [step + 1 if form == "tensor weight" else 1 for step in steps]
    assert epoch[name] == pytest.approx(np.average(steps, weights=weights))
    if (form, devices.is_host(torch.ones(1, device=device))) != ("tensor weight", True):
        assert len(long_ways) <= 3  # the first call, and any after the worker has slept


def test_the_drop_in_takes_it(device, long_ways):
    with SummaryWriter("run") as writer:
        for step in range(20):
            writer.add_scalar("a", torch.tensor(step, device=device), step)
            writer.add_scalar("b", 0.5, step, walltime=1000.0)
    assert tensorboard.scalars("run") == {
        "a": [(step, step) for step in range(20)],
        "b": [(step, 0.5) for step in range(20)],
    }
    assert len(long_ways) <= 4


@pytest.mark.cuda
@pytest.mark.parametrize("transfer", ["kernel", "events"])
def test_a_side_stream_takes_it(long_ways, memory, transfer):
    with AsyncLogger(memory, transfer=transfer) as logger:
        for step in range(20):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.full((), step, device="cuda")
                logger.log({"a": x, "b": -x}, step)
    assert memory.history["b"] == [(step, -step) for step in range(20)]
    assert len(long_ways) <= 3


def test_an_ordered_dict_is_read_in_its_own_order(logger, history):
    values = OrderedDict(a=1.0, b=2.0)
    for step in range(4):
        logger.log(values, step)
        values.move_to_end(next(iter(values)))
    assert history() == {"a": [(s, 1) for s in range(4)], "b": [(s, 2) for s in range(4)]}


def test_a_list_of_names_that_is_changed(logger, history):
    names = ["a", "b"]
    for step in range(4):
        logger.log(torch.tensor([1, 2]), step, name=names)
        names.reverse()
    assert history()["a"] == [(0, 1), (1, 2), (2, 1), (3, 2)]


def test_a_mapping_that_fails_later_gets_the_usual_error(logger, history):
    class Fickle(UserDict):
        def items(self):
            return self.get("items") or super().items()

    logger.log(Fickle(a=1), 0)
    for items in ([1], [(1, 2, 3)], 5):
        with pytest.raises((TypeError, ValueError)):
            logger.log(Fickle(items=items), 1)
    assert history() == {"a": [(0, 1)]}


def shrunk(tensor):
    tensor.untyped_storage().resize_(4)
    return tensor


def test_a_vector_whose_storage_has_shrunk_is_refused(device, logger, history):
    logger.log({"a": torch.ones(4, device=device)}, 0)
    with pytest.raises(ValueError, match="no memory of its own"):
        logger.log({"a": shrunk(torch.ones(4, device=device))}, 1)
    assert history()["a/3"] == [(0, 1)]


@pytest.mark.parametrize("part", [2, slice(2, 4)], ids=["scalar", "vector"])
def test_a_view_of_a_tensor_that_has_no_memory(device, logger, history, part):
    x = torch.arange(4.0, device=device, requires_grad=True)
    [zeros] = torch.autograd.grad(x.sgn().sum(), x)  # a ZeroTensor
    logger.log({"a": x[part]}, 0)
    logger.log({"a": zeros[part]}, 1)
    assert history()["a" if part == 2 else "a/0"] == [(0, 2), (1, 0)]


def test_an_exception_of_a_signal_handler_gets_through(logger):
    class Preempted(Exception):
        pass

    def handler():
        raise Preempted

    values = {"a": UserDict(b=torch.ones(())), "c": np.float32(1)}
    logger.log(values, 0)
    for step, point in enumerate(each_point(handler), 1):
        with torch.device("cpu"):  # a mode, and so Python code in torch's methods
            try:
                point.run(lambda: logger.log(values, step))  # noqa: B023
            except Preempted:
                continue
        assert point.where is None


SHAPES = [(4,), (2, 2), (1, 4), (1, 1, 1, 1, 4)]
LEAVES = [
    lambda n: shrunk(torch.arange(n, n + 4.0)),
    *(lambda n, t=t: torch.tensor(n).to(t) for t in (torch.float, torch.half, torch.long, bool)),
    *(lambda n, s=s: torch.arange(n, n + 4.0).view(s) for s in SHAPES),
    lambda n: torch.arange(n, n + 4.0).view(2, 2).t(),
    lambda n: torch.arange(n, n + 8.0)[::2],
    lambda n: torch.arange(n, n + 9000.0)[7],
    lambda n: torch.tensor([float(n)]),
    lambda n: torch.tensor(n * 1j).conj().imag,
    lambda n: torch._efficientzerotensor(()),
    lambda n: torch.ones(0),
    *(int, float, bool, np.float32, np.int8, np.bool_),
    lambda n: np.uint64(2**64 - 1 - n),
    lambda n: -(2**63) - n,
    lambda n: None,
]
leaves = st.sampled_from(LEAVES)
keys = st.sampled_from(["a", "b", 1, 1.0])
kinds = st.sampled_from([dict, dict, OrderedDict, UserDict, lambda items: defaultdict(int, items)])
forms = st.recursive(
    leaves, lambda inner: st.tuples(kinds, st.dictionaries(keys, inner, max_size=2)), max_leaves=4
)
calls = st.tuples(
    forms,
    st.sampled_from([None, None, None, "a", list("wxyz"), tuple("zyxw")]),
    st.sampled_from([lambda n: 1] * 8 + LEAVES[:3] + [float, lambda n: -1]),
)


def build(form, number):
    if callable(form):
        return form(number)
    kind, inside = form
    return kind({key: build(inner, number + 1) for key, inner in inside.items()})


def play(program):
    """All that a program of calls leads to."""
    errors = []
    with AsyncLogger(memory := Memory(), reduce={"*": "sum"}) as logger, logger.epoch(0):
        for index, ((form, name, weight), step) in enumerate(program):
            try:
                logger.log(build(form, index), step, name=name, weight=weight(index))
            except (TypeError, ValueError) as error:
                errors.append((index, str(error)))
    return repr(sorted(memory.history.items())), errors, logger.step


@settings(max_examples=150)
@given(
    st.lists(calls, min_size=1, max_size=4).flatmap(
        lambda few: st.lists(
            st.tuples(st.sampled_from(few), st.none() | st.integers(0, 5)), min_size=8, max_size=20
        )
    ),
    st.sampled_from([None, "kernel", "events"]),
)
def test_remembered_plans_change_nothing(program, transfer):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", AsyncLogWarning)
        if transfer:
            FakeDevice(patch, transfer).resume()
        with_plans = play(program)
        patch.setattr(plan_cache.PlanCache, "learn", lambda *_: None)
        assert with_plans == play(program)


@pytest.mark.parametrize("count", [499, 500, 501, 1024, 1025])
def test_calls_at_the_limits_of_the_extension(device, logger, history, count):
    names = [f"m{index}" for index in range(count)]
    for step in range(0, 9, 3):
        vector = torch.arange(count, device=device) + step
        logger.log(vector, step, name=names)
        logger.log(dict(zip(names, vector + 1, strict=True)), step + 1)
        logger.log({name: {"deep": step} for name in names}, step + 2)
    points = history()
    assert points[names[-1]] == [(step, count - 1 + step) for step in (0, 1, 3, 4, 6, 7)]
    assert points[f"{names[-1]}/deep"] == [(2, 0), (5, 3), (8, 6)]


def test_both_ways_keep_the_order_of_the_calls(device, memory):
    with AsyncLogger(memory, reduce={"*": "last"}) as logger:
        for step in range(50):
            for index in range(step % 4 + 1):  # a NumPy step is Python's to check
                value = torch.tensor(index, device=device)
                logger.log(value, np.int64(step) if (index + step // 4) % 2 else step)
    assert memory.history["loss"] == [(step, step % 4) for step in range(50)]


def test_a_call_keeps_no_reference_to_its_arguments(device, logger, history):
    x, large = torch.ones((), device=device), torch.ones(9000, device=device)[0]
    name, number, step = "A".lower() * 50, float("1.5"), 10**6  # a constant may be immortal
    inner = UserDict({name: x})
    names, watched = [name, "b"], (x, large, name, number, step, inner)

    def log():
        logger.log({name: x, "b": {name: number, "c": inner}}, step, weight=x)
        logger.log(x.repeat(2), name=names)
        logger.log(large, step, name=name)
        with pytest.raises(TypeError):
            logger.log({name: inner, "b": {1j}}, step)

    counts = []
    for _ in range(3):
        for _ in range(50):
            log()
        history()
        gc.collect()
        counts.append(list(map(sys.getrefcount, watched)))
    assert counts[1] == counts[2]


def test_a_closed_logger_is_collected(device):
    with AsyncLogger(None) as logger:
        for step in range(3):
            logger.log(torch.ones((), device=device), step)
    queue = weakref.ref(logger._recorder.queue)
    del logger
    gc.collect()
    assert queue() is None


@pytest.mark.parametrize("step", [None, 0])
def test_ctrl_c_in_the_python_code_that_a_known_call_runs(fake_device, step):
    fake_device.resume()
    for point in each_point():
        with AsyncLogger(memory := Memory(), reduce={"*": "sum"}) as logger:
            values = UserDict(a=torch.tensor(1), b=torch.tensor(1))
            logger.log(values, step)
            point.run(lambda: logger.log(values, step))  # noqa: B023
            other = threading.Thread(target=logger.log, args=(values, step), daemon=True)
            other.start()
            other.join(20)
            assert not other.is_alive(), point.where
        whole, absent = ([(0, 1), (1, 1), (2, 1)], [(0, 3)]), ([(0, 1), (1, 1)], [(0, 2)])
        assert memory.history["a"] == memory.history["b"] in (*whole, *absent)


@needs_extension
@pytest.mark.parametrize("fake_transfer", ["kernel"])
def test_another_context_is_left_to_python(fake_device, long_ways, logger, history):
    fake_device.resume()
    fake_device.kernel.context = None
    for step in range(20):
        logger.log(torch.tensor(step), step)
    assert history()["loss"] == [(step, step) for step in range(20)]
    assert len(long_ways) == 20
