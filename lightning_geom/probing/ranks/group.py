"""The processes that measure together. A failure on one is raised on all, and leaves none waiting."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_geom._errors import ProbeError, describe
from lightning_geom.probing.ranks.packing import pack, unpack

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

    def _bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _sizes(self, own: int) -> list[int]:
        """Every rank's number of bytes."""
        sizes = torch.tensor([own if rank == self.rank else 0 for rank in range(self.world_size)], device=self._device)
        self.agree()
        dist.all_reduce(sizes)
        return sizes.tolist()

    @torch.inference_mode(False)
    def _exchange(self, value: T, senders: range) -> list[T]:
        """All that can fail on one rank, such as pickling or finding memory, is followed by `agree`."""
        if self.world_size == 1:
            return [value]
        own = pack(value, self._device) if self.rank in senders else self._bytes(0)
        sizes = self._sizes(len(own))
        packed = [own if sender == self.rank else self._bytes(sizes[sender]) for sender in senders]
        self.agree()
        for sender in senders:
            dist.broadcast(packed[sender], src=sender)
        return [value if sender == self.rank else unpack(packed[sender]) for sender in senders]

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

    @torch.inference_mode(False)
    def scatter(self, values: Sequence[T]) -> T:
        """The first rank has a value for each rank, which gets that one alone."""
        if self.world_size == 1:
            return values[0]
        others = [pack(value, self._device) for value in values[1:]] if self.rank == 0 else []
        size = self._sizes(max(map(len, others), default=0))[0]
        own = self._bytes(size)
        parts = [self._bytes(size), *(part.resize_(size) for part in others)] if self.rank == 0 else None
        self.agree()
        dist.scatter(own, parts, src=0)
        return values[0] if self.rank == 0 else unpack(own)

    def sum(self, tensor: Tensor, readers: Collection[int]) -> None:
        """Sum over ranks, in place on the `readers`. Call `agree` first."""
        if len(readers) > 1:
            dist.all_reduce(tensor)
        elif self.world_size > 1:
            dist.reduce(tensor, dst=min(readers))
