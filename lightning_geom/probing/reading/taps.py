"""Taking tensors from a pass that are no measured layer's, such as the arguments of the loss."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from lightning_geom.probing.reading.hooks import CallId, StopPass, activations
from lightning_geom.runtime.state.bounds import operation_name
from lightning_geom.runtime.state.journal import listening


class Operation(NamedTuple):
    """The `nth` ATen operation of this name, counted from 0, once the call `after` has finished."""

    after: CallId
    name: str
    nth: int


class ModuleOutput(NamedTuple):
    """The activation number `index` in the output of a call."""

    after: CallId
    index: int  # type: ignore[assignment]


class Tap:
    """Gives `receive` the arguments of an operation before it runs, or a module's output as the only argument.

    A watcher calls `after_call` for each call that finishes, and holds the tap open with `with`.

    Args:
        may_stop: Says whether the pass may end at the operation, which then never runs.
    """

    def __init__(
        self,
        source: Operation | ModuleOutput,
        receive: Callable[[tuple[Any, ...]], None],
        may_stop: Callable[[], bool] = lambda: True,
    ) -> None:
        self.source = source
        self.is_done = False
        self._receive = receive
        self._may_stop = may_stop
        self._seen = 0
        self._listening = ExitStack()

    def __enter__(self) -> "Tap":
        return self

    def __exit__(self, *_: object) -> None:
        self._listening.close()

    def after_call(self, call_id: CallId, output: Any) -> None:
        if call_id != self.source.after:
            return
        if isinstance(self.source, Operation):
            self._listening.enter_context(listening(self._before_operation))
            return
        self.is_done = True
        found = activations(output)[self.source.index : self.source.index + 1]
        if found and isinstance(found[0], Tensor):
            self._receive((found[0],))

    def _before_operation(self, operation: Any, args: tuple[Any, ...]) -> None:
        assert isinstance(self.source, Operation)
        if self.is_done or operation_name(operation) != self.source.name:
            return
        self._seen += 1
        if self._seen > self.source.nth:
            self.is_done = True
            self._receive(args)
            if self._may_stop():
                raise StopPass
