"""Holding back signals while the model has other weights than its own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Handlers run on leaving, since one may save a checkpoint, as SLURM's requeue does. Ctrl-C still acts at once."""
    received: list[int] = []

    def deliver() -> None:
        for number in received:
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver)
        for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            # Alarms end work that hangs, and a loader must hear at once that a worker has died.
            is_urgent = getattr(number, "name", "") in ("SIGALRM", "SIGCHLD") or handler is signal.default_int_handler
            if callable(handler) and not is_urgent:
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: received.append(number))
        yield
