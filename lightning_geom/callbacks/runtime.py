"""Running the probe the way a Trainer runs a batch, on all its ranks."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_geom._errors import ProbeError, describe
from lightning_geom.callbacks import internals, sharding
from lightning_geom.probing.batches import map_tensors
from lightning_geom.probing.runtime import Runtime

T = TypeVar("T")

_SERVED = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_REFUSED = ("DeepSpeed", "XLA")
_SUPPORTED = "It supports one device, DDP, FSDP, and FSDP2 through ModelParallelStrategy."


def check_strategy(trainer: Trainer, callback: str) -> None:
    names = [cls.__name__ for cls in type(trainer.strategy).__mro__]
    if not _SERVED & set(names) or any(word in name for name in names for word in _REFUSED):
        raise ValueError(f"{callback} cannot run under {names[0]}. {_SUPPORTED} Use `measure` on a checkpoint instead.")
    if sharding.uses_tensor_parallelism(trainer.lightning_module):
        raise ValueError(f"{callback} cannot run under {names[0]} with tensor parallelism. {_SUPPORTED}")


class TrainerRuntime(Runtime):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.lightning_module)
        self.trainer = trainer
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        self._wrapper = trainer.strategy.model or self.model
        self.sharded = sharding.is_sharded(self._wrapper)
        # Batches copied from the training loop have been through the hooks already.
        self.runs_transfer_hooks = True
        self._agreed: BaseException | None = None

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        sharding.prepare(self._wrapper)
        with ExitStack() as stack:
            stack.enter_context(super().undisturbed())
            if self.trainer.training:
                # Transfer hooks read this to decide whether to augment.
                stack.callback(setattr, self.trainer, "training", True)
                self.trainer.validating = True
            yield

    def transfer(self, batch: Any) -> Any:
        if not self.runs_transfer_hooks:
            return map_tensors(batch, lambda tensor: tensor.to(self.device))
        batch = internals.before_transfer(self.model, self.trainer.precision_plugin.convert_input(batch))
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def run(self, forward: Callable[[], T]) -> T:
        # DDP's wrapper is bypassed: a pass through it would count as an iteration.
        with self.trainer.precision_plugin.forward_context():
            if self.sharded:
                return sharding.run_sharded(self._wrapper, self.model, forward, self._agree)
            return forward()

    def editable_weights(self) -> AbstractContextManager[Any]:
        if not self.sharded:
            return nullcontext()
        self._agree()
        return sharding.whole_parameters(self._wrapper)

    def share_buffers(self) -> None:
        if self.world_size == 1:
            return
        # Each rank's BatchNorm statistics have followed its own batches since the last step began.
        own = {name: buffer for name, buffer in self.model.named_buffers() if type(buffer) is Tensor}
        first = self.broadcast({name: buffer.cpu() for name, buffer in own.items()} if self.rank == 0 else {})
        for name, buffer in own.items():
            if name in first and first[name].shape == buffer.shape:
                buffer.copy_(first[name])

    def _agree(self, error: Exception | None = None) -> None:
        """The one exchange that a failed rank still takes part in. It raises on every rank if any failed."""
        if self.world_size == 1:
            return
        with torch.inference_mode(False):
            failed = torch.tensor([int(error is not None)], device=self.device)
            dist.all_reduce(failed)
            if not failed.item():
                return
            causes: list[Any] = [None] * self.world_size
            dist.all_gather_object(causes, error and describe(error))
        rank = next(rank for rank, cause in enumerate(causes) if cause is not None)
        self._agreed = error or ProbeError(f"on rank {rank}: {causes[rank]}")
        raise self._agreed

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is not self._agreed:
                self._agree(error)
            raise
        self._agree()

    def _exchange(self, value: T, senders: range) -> list[T]:
        if self.world_size == 1:
            return [value]
        # Pickled first, so that a value that cannot be pickled fails before anyone waits for it.
        payload = pickle.dumps(value) if self.rank in senders else b""
        self._agree()
        received = []
        with torch.inference_mode(False):
            for sender in senders:
                box = [payload]
                dist.broadcast_object_list(box, src=sender)
                received.append(box[0])
        return [value if sender == self.rank else pickle.loads(data) for sender, data in enumerate(received)]

    def broadcast(self, value: T) -> T:
        return self._exchange(value, range(1))[0]

    def gather(self, value: T) -> list[T]:
        return self._exchange(value, range(self.world_size))

    def add_up(self, tensors: list[Tensor]) -> None:
        if self.world_size > 1:
            self._agree()
            for tensor in tensors:
                dist.all_reduce(tensor)
