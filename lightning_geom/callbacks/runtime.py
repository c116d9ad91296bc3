"""Running the probe the way a Trainer runs a batch, on all its ranks."""

import math
import os
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_geom.callbacks import internals
from lightning_geom.runtime.batches import Batch
from lightning_geom.runtime.lightning_module import ModuleRuntime
from lightning_geom.runtime.ranks import sharding
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.runtime.settings import flat_settings, training_settings

_TRAINER_SETTINGS = (
    "max_epochs",
    "max_steps",
    "num_training_batches",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "precision",
    "world_size",
)
_SERVED = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_REFUSED = ("DeepSpeed", "XLA")
_SUPPORTED = "It supports one device, DDP, FSDP, and FSDP2 through ModelParallelStrategy."


def check_strategy(trainer: Trainer, callback: str) -> None:
    """Raise for a strategy under which a pass of ours could harm training."""
    names = [cls.__name__ for cls in type(trainer.strategy).__mro__]
    if not _SERVED & set(names) or any(word in name for name in names for word in _REFUSED):
        raise ValueError(f"{callback} cannot run under {names[0]}. {_SUPPORTED} Use `measure` on a checkpoint instead.")
    if sharding.uses_tensor_parallelism(trainer.lightning_module):
        raise ValueError(f"{callback} cannot run under {names[0]} with tensor parallelism. {_SUPPORTED}")


class TrainerRuntime(ModuleRuntime):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        strategy = trainer.strategy
        ranks = Ranks(trainer.global_rank, trainer.world_size, strategy.root_device)
        super().__init__(trainer.lightning_module, ranks, strategy.model, trainer.precision_plugin.forward_context)

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self.trainer.optimizers

    def last_step(self) -> float:
        steps = self.trainer.estimated_stepping_batches if self.trainer.state.fn == "fit" else math.inf
        return steps if 0 < steps < math.inf else math.nan

    def host_choices(self, stored: Batch) -> list[frozenset[int]]:
        return []  # The Trainer's own transfer decides, as in training.

    def transfer(self, batch: Any, on_host: frozenset[int]) -> Any:
        batch = internals.before_transfer(self.model, self.trainer.precision_plugin.convert_input(batch))
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def settings(self) -> dict[str, str]:
        """Return what a comparison of runs may need: the hyperparameters, and how the Trainer trains."""
        trainer: Any = self.trainer
        given = {
            **internals.logged_hyperparameters(trainer.lightning_module),
            "data": internals.logged_hyperparameters(trainer.datamodule),
            "trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS},
            "seed": os.environ.get("PL_GLOBAL_SEED"),
        }
        return flat_settings(given) | training_settings(self)
