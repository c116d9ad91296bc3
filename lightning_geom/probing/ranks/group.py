"""The processes that measure together. A failure on one is raised on all, and leaves none waiting."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_geom._errors import ProbeError, describe

T = TypeVar("T")


class Ranks:
    """Work goes inside `together()`, and each exchange first checks that no rank has failed.

    With a `world_size` of 1 nothing is exchanged, whether or not `torch.distributed` is in use.
    """

    def __init__(self, rank: int = 0, world_size: int = 1, device: torch.device | None = None) -> None:
        self.rank, self.world_size, self._device = rank, world_size, device
        self._agreed: BaseException | None = None

    def agree(self, error: Exception | None = None) -> None:
        """The one exchange that a failed rank still takes part in. It raises on every rank if any failed."""
        if self.world_size == 1:
            return
        with torch.inference_mode(False):
            failed = torch.tensor([int(error is not None)], device=self._device)
            dist.all_reduce(failed)
            if not failed.item():
                return
            causes: list[Any] = [None] * self.world_size
            dist.all_gather_object(causes, error and describe(error))
        rank = next(rank for rank, cause in enumerate(causes) if cause is not None)
        self._agreed = error or ProbeError(f"on rank {rank}: {causes[rank]}")
        raise self._agreed

    def has_agreed_on(self, error: BaseException) -> bool:
        return error is self._agreed

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception on any rank inside is raised on all."""
        try:
            yield
        except Exception as error:
            if not self.has_agreed_on(error):
                self.agree(error)
            raise
        self.agree()

    def _exchange(self, value: T, senders: range) -> list[T]:
        if self.world_size == 1:
            return [value]
        # Pickled first, so that a value that cannot be pickled fails before anyone waits for it.
        payload = pickle.dumps(value) if self.rank in senders else b""
        self.agree()
        received = []
        with torch.inference_mode(False):
            for sender in senders:
                box = [payload]
                dist.broadcast_object_list(box, src=sender)
                received.append(box[0])
        return [value if sender == self.rank else pickle.loads(data) for sender, data in enumerate(received)]

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        return self._exchange(value, range(1))[0]

    def first_number(self, number: int) -> int:
        """The first rank's number, in one small exchange, for use at every step."""
        if self.world_size == 1:
            return number
        shared = torch.tensor([number], device=self._device)
        dist.broadcast(shared, src=0)
        return int(shared)

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return self._exchange(value, range(self.world_size))

    def sum(self, tensors: list[Tensor]) -> None:
        """Sum each tensor over ranks, in place."""
        if self.world_size > 1:
            self.agree()
            for tensor in tensors:
                dist.all_reduce(tensor)
