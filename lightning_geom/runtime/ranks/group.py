"""The processes that measure together. A failure on one is raised on all, and leaves none waiting."""

import io
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_geom._errors import ProbeError, describe, is_out_of_memory

T = TypeVar("T")

_AGREED = "_lightning_geom_agreed"


def pack(value: Any, device: torch.device | None) -> Tensor:
    """Return a value as a tensor of bytes, which begin with their number."""
    file = io.BytesIO()
    torch.save(value, file)
    data = bytearray(file.tell().to_bytes(8, "little")) + file.getbuffer()
    return torch.frombuffer(data, dtype=torch.uint8).to(device)


def unpack(packed: Tensor) -> Any:
    """Return the packed value, ignoring any bytes after it. Device tensors arrive on the device of `packed`."""
    data = packed.cpu().numpy().data
    file = io.BytesIO(data[8 : 8 + int.from_bytes(data[:8], "little")])

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=packed.device)

    return torch.load(file, map_location=place, weights_only=False)


class Ranks:
    """Work goes inside `together()`, and each exchange first checks that no rank has failed.

    With a `world_size` of 1 nothing is exchanged, whether or not `torch.distributed` is in use. `rank` counts within
    `group`, which by default is all processes.
    """

    def __init__(
        self, rank: int = 0, world_size: int = 1, device: torch.device | None = None, group: Any = None
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self._device = device or torch.device("cpu")
        self._group = group
        # The last shared failure carries this mark. To hold the exception itself would keep its tensors alive.
        self._failure_mark = uuid.uuid4()

    def _global(self, rank: int) -> int:
        return rank if self._group is None else dist.get_global_rank(self._group, rank)

    def agree(self, error: Exception | None = None) -> None:
        """Raise on every rank if any has failed. This is the one exchange that a failed rank still takes part in.

        All ranks raise the same type with the same text, so that code which looks at the error stays in step.
        """
        if self.world_size == 1:
            return
        with torch.inference_mode(False):
            failed = torch.tensor([int(error is not None)], device=self._device)
            dist.all_reduce(failed, group=self._group)
            if not failed.item():
                return
            causes: list[Any] = [None] * self.world_size
            own = error and (is_out_of_memory(error), describe(error))
            dist.all_gather_object(causes, own, group=self._group)
        if error is None or any(cause != own for cause in causes):
            failures = [(rank, *cause) for rank, cause in enumerate(causes) if cause is not None]
            rank, lacks_memory, text = max(failures, key=lambda failure: failure[1])
            shared = (torch.OutOfMemoryError if lacks_memory else ProbeError)(f"on rank {rank}: {text}")
            shared.__cause__ = error
            error = shared
        self._failure_mark = uuid.uuid4()
        setattr(error, _AGREED, self._failure_mark)
        raise error

    def has_agreed_on(self, error: BaseException) -> bool:
        return getattr(error, _AGREED, None) == self._failure_mark

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on all ranks an exception that any rank raises inside."""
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
        """Return every rank's number of bytes."""
        sizes = torch.tensor([own if rank == self.rank else 0 for rank in range(self.world_size)], device=self._device)
        self.agree()
        dist.all_reduce(sizes, group=self._group)
        return sizes.tolist()

    @torch.inference_mode(False)
    def _exchange(self, value: T, senders: range) -> list[T]:
        """Return the value of each sender. All that can fail on one rank, such as pickling, comes before an `agree`."""
        if self.world_size == 1:
            return [value]
        own = pack(value, self._device) if self.rank in senders else self._bytes(0)
        sizes = self._sizes(len(own))
        packed = {sender: own if sender == self.rank else self._bytes(sizes[sender]) for sender in senders}
        self.agree()
        for sender in senders:
            dist.broadcast(packed[sender], src=self._global(sender), group=self._group)
        return [value if sender == self.rank else unpack(packed[sender]) for sender in senders]

    def broadcast(self, value: T, sender: int = 0) -> T:
        """Return one rank's value, by default the first's."""
        return self._exchange(value, range(sender, sender + 1))[0]

    def first_numbers(self, *numbers: int) -> list[int]:
        """Return the first rank's numbers. It takes one small exchange, so it can be used at every step."""
        if self.world_size == 1:
            return list(numbers)
        shared = torch.tensor(numbers, dtype=torch.long, device=self._device)
        dist.broadcast(shared, src=self._global(0), group=self._group)
        return shared.tolist()

    def first_number(self, number: int) -> int:
        return self.first_numbers(number)[0]

    def gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        return self._exchange(value, range(self.world_size))

    @torch.inference_mode(False)
    def scatter(self, values: Sequence[T]) -> T:
        """Return this rank's entry of the first rank's `values`."""
        if self.world_size == 1:
            return values[0]
        others = [pack(value, self._device) for value in values[1:]] if self.rank == 0 else []
        size = self._sizes(max(map(len, others), default=0))[0]
        own = self._bytes(size)
        parts = [self._bytes(size), *(part.resize_(size) for part in others)] if self.rank == 0 else None
        self.agree()
        dist.scatter(own, parts, src=self._global(0), group=self._group)
        return values[0] if self.rank == 0 else unpack(own)

    def sum(self, tensor: Tensor, destinations: Collection[int]) -> None:
        """Sum over ranks, in place on the ranks in `destinations`. Call `agree` first."""
        if len(destinations) > 1:
            dist.all_reduce(tensor, group=self._group)
        elif self.world_size > 1:
            dist.reduce(tensor, dst=self._global(min(destinations)), group=self._group)
