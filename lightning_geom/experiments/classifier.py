"""The LightningModule that the application trains."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from typing_extensions import override


def is_chain(network: nn.Module) -> bool:
    return isinstance(network, nn.Sequential) and type(network).forward is nn.Sequential.forward


class Classifier(LightningModule):
    """Adopts the layers of a `Sequential`, so that their names carry no prefix. Any other network is `net`."""

    def __init__(self, network: nn.Module, optimizer: Callable[..., torch.optim.Optimizer], one_cycle: bool) -> None:
        super().__init__()
        for name, layer in network._modules.items() if is_chain(network) else [("net", network)]:
            self.add_module(name, layer)
        self._optimizer, self._one_cycle = optimizer, one_cycle

    @override
    def forward(self, x: Tensor) -> Tensor:
        for layer in self._modules.values():  # `children` would skip a layer that is used twice.
            x = layer(x)  # type: ignore[misc]
        return x

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        logits, labels = self(batch[0]), batch[1]
        self.log("val/loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)
        self.log("val/accuracy", (logits.argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    @override
    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])
        steps = self.trainer.estimated_stepping_batches
        if not self._one_cycle or not 4 <= steps < float("inf"):
            return optimizer
        peak = optimizer.defaults["lr"]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, int(steps), cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A run resumed with more epochs stretches its cycle; the stored length would make the scheduler raise.
        for state in checkpoint.get("lr_schedulers", ()):
            for key in ("total_steps", "_schedule_phases"):
                state.pop(key, None)
