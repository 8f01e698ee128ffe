"""A binding is the one adapter between a logger and a sink, which may be any object with `write`.

A binding is what one logger has opened for one of its targets. That may be several sinks in a
wrapper, and the binding answers for them all. Nothing else looks for a sink's optional members.

A sink that two loggers share may need something for each, such as its own wandb helper. It keeps
that in the binding of the logger that is calling it, and so needs no table of loggers itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, get_args

from asynclog.core.batch import Batch, Item
from asynclog.sinks.base import BuiltInSink, Globs, Layers, Sink, SinkContext, select
from asynclog.sinks.calls import call_once, run_to_end

T = TypeVar("T")


class SinkOptions(NamedTuple):
    every: int
    axis: str | None
    only: Globs | None
    layers: str  # one of `Layers`
    takes_corrections: bool
    takes_media: bool
    keeps_steps: bool  # it ignores the axis
    steps_only_rise: bool  # it refuses an item at an earlier step than the last

    def select(self, items: list[Item]) -> list[Item]:
        """Return the parts of the items that the sink takes."""
        if not self.takes_media:
            items = [item for item in items if isinstance(item, Batch)]
        return [part for item in items if (part := select(item, self.only)) is not None]


class Binding:
    """The user's thread uses it while the target opens. After that, the sink's thread does."""

    def __init__(self, target: Sink, context: SinkContext) -> None:
        self.target = target
        self.context = context
        self.is_open = False  # the target's own `open` is over
        self.to_flush_and_close: list[object] = [target]
        self.upload_advice: str | None = None  # any thread may read it: see `uploading`
        self._opened: dict[int, tuple[object, Any]] = {}  # by id: a built-in sink, and its state

    @property
    def sinks(self) -> list[object]:
        """The target, and the built-in sinks that are known to be beneath it."""
        return [self.target, *(sink for sink, _ in list(self._opened.values()))]

    @property
    def is_wrapper(self) -> bool:
        return any(sink is not self.target for sink in self.sinks)

    @property
    def _built_in(self) -> list[BuiltInSink]:
        return list({id(x): x for x in self.sinks if isinstance(x, BuiltInSink)}.values())

    def options(self, every: int = 1, axis: str | None = None) -> SinkOptions:
        """`every` and `axis` are the logger's. The answer may change as `sinks` grows."""
        target, *beneath = sinks = self.sinks
        built_in = target if isinstance(target, BuiltInSink) else BuiltInSink()
        # The sinks beneath a wrapper get the same items, and so share the first axis among them.
        axes = (getattr(sink, "axis", None) for sink in sinks)
        return SinkOptions(
            every=getattr(target, "every", None) or every,
            axis=next((each for each in axes if isinstance(each, str)), None) or axis,
            only=built_in._only_globs,
            layers=_layers_of(target) or _common_layers(beneath),
            takes_corrections=all(getattr(sink, "takes_corrections", True) for sink in sinks),
            takes_media=hasattr(target, "write_media"),
            keeps_steps=built_in._keeps_steps,
            steps_only_rise=any(sink._steps_only_rise for sink in self._built_in),
        )

    def open(self) -> None:
        self.call("open", self.context)
        self.is_open = True

    def call(self, method: str, *arguments: object) -> None:
        """Call a method of the target, if it has it, with no retry."""
        if hasattr(self.target, method):
            self.run(lambda: run_to_end(getattr(self.target, method)(*arguments)))

    # The sender calls these three within `run`, and retries them.

    def write(self, item: Item) -> object:
        target: Any = self.target
        return target.write(item) if isinstance(item, Batch) else target.write_media(item)

    def command(self, method: str) -> None:
        for sink in self.to_flush_and_close:
            if hasattr(sink, method):
                call_once(getattr(sink, method))

    def restart(self, context: SinkContext) -> None:
        for sink in self.sinks:  # a wrapper need not pass it on
            if callable(restart := getattr(sink, "restart", None)):
                run_to_end(restart(context))

    def unconfirmed(self) -> list[Item] | None:
        """Return the items that the sinks have taken but not stored, or None if none can tell."""
        answers = [x for sink in self._built_in if (x := self.run(sink._unconfirmed)) is not None]
        return [item for items in answers for item in items] if answers else None

    def replay_targets(self) -> list[list[str]]:
        return [x for sink in self._built_in if (x := self.run(sink._replay_arguments))]

    def run(self, function: Callable[[], T]) -> T:
        """Call the function with this as the thread's current binding.

        Not a context manager: Ctrl-C could skip its exit, and the user's thread would then look
        like a sink's thread for ever.
        """
        outer = _current.get()
        try:
            _current.set(self)
            return function()
        finally:
            _current.set(outer)

    def has_opened(self, sink: object) -> bool:
        return id(sink) in self._opened

    def note_opened(self, sink: object) -> None:
        self._opened.setdefault(id(sink), (sink, None))

    def adopt(self, sink: object) -> None:
        """Flush and close this sink too, as the target passes on only the writes."""
        self.note_opened(sink)
        if sink is not self.target:
            self.to_flush_and_close.append(sink)


@contextmanager
def opening(sinks: Sequence[Sink], context: SinkContext) -> Iterator[list[Binding]]:
    """Open the sinks. If one of them fails, or the block does, close those that are open."""
    bindings = [Binding(sink, context) for sink in sinks]
    with ExitStack() as opened:
        for binding in bindings:
            binding.open()
            opened.callback(binding.call, "close")
        yield bindings
        opened.pop_all()


_current: ContextVar[Binding | None] = ContextVar("asynclog_binding", default=None)


def current_binding() -> Binding | None:
    """Return None unless a logger is calling a sink on this thread."""
    return _current.get()


@contextmanager
def uploading(advice: str) -> Iterator[None]:
    """Wrap a library's own last upload, which shows no progress, and may outlast an outage.

    The logger waits for it as the library would. If the user or a signal has set a deadline, the
    warning at that deadline ends in `advice`.
    """
    binding = _current.get()
    try:
        if binding is not None:
            binding.upload_advice = advice
        yield
    finally:
        if binding is not None:
            binding.upload_advice = None


def remember(sink: object, state: object) -> None:
    """A sink's `open` calls this to keep its state for the logger that is calling."""
    if (binding := _current.get()) is not None:
        binding._opened[id(sink)] = sink, state


def recall(sink: object) -> Any:
    """Return the remembered state, or None if no logger is known, as on a wrapper's thread."""
    binding = _current.get()
    _, state = (None, None) if binding is None else binding._opened.get(id(sink), (None, None))
    return state


def _layers_of(sink: object) -> str | None:
    """A user's sink may mean something else by `layers`, so other values are ignored."""
    layers = getattr(sink, "layers", None)
    return layers if isinstance(layers, str) and layers in get_args(Layers) else None


def _common_layers(sinks: Sequence[object]) -> str:
    """A target without `layers` gets the least that serves all of its built-in sinks."""
    wanted = {_layers_of(sink) or getattr(sink, "_default_layers", "all") for sink in sinks}
    return next((x for x in ("thinned", "all", "peaks", "none") if x in wanted), "all")
