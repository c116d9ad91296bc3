"""What a user would pick instead: stable-pretraining's RankMe and online kNN, at the same layers.

Installing it adds its own callbacks to every Trainer, so give it an environment of its own.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.harness import Bench, Row
from benchmarks.training import HookClock, fit
from lightning_geom import measure
from lightning_geom.experiments.classifier import Classifier


class _Exposing(Classifier):
    """Those callbacks read the layers from what the steps return."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._layers, self._seen = dict(self.named_children()), {}
        self.callbacks_modules, self.callbacks_metrics = nn.ModuleDict(), nn.ModuleDict()

    def forward(self, x: Tensor) -> Tensor:
        for name, layer in self._layers.items():
            x = layer(x)
            self._seen[name] = x.detach().flatten(1)
        return x

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return {"loss": super().training_step(batch, batch_idx), **self._seen}

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        super().validation_step(batch, batch_idx)
        return self._seen


def stable_pretraining(bench: Bench) -> Iterator[Row]:
    work = "That epoch with stable-pretraining's RankMe and online kNN"
    if find_spec("stable_pretraining") is None:
        yield Row(work, "stable-pretraining is not installed")
        return
    from stable_pretraining.callbacks import OnlineKNN, RankMe
    from stable_pretraining.callbacks.queue import OnlineQueue

    net, (x, labels) = bench.trained(), bench.data().held_out(8)
    callbacks: list[Callback] = []
    for name in list(measure(net, (x, labels)).scalars)[1:]:
        width = net[: 1 + list(dict(net.named_children())).index(name)](x.to(bench.device))[0].numel()
        accuracy = {"accuracy": MulticlassAccuracy(10)}
        callbacks.append(RankMe(f"rankme_{name}", name, 1024, width))
        callbacks.append(OnlineKNN(f"knn_{name}", name, "label", 1024, accuracy, width, num_classes=10))
    data, clock = bench.data(), HookClock(bench, RankMe, OnlineKNN, OnlineQueue)
    prepare = data.on_after_batch_transfer
    data.on_after_batch_transfer = lambda batch, number: dict(enumerate(prepare(batch, number)), label=batch[1])
    fit(bench, data, [*callbacks, clock], _Exposing, limit_val_batches=10)
    logged = {key.split("_")[0] for key in data.trainer.callback_metrics}
    assert {"rankme", "eval/knn"} <= logged, logged
    yield Row(work, f"{clock.added:+.1%} ({clock.in_epoch:.3g} s of {clock.epoch:.4g} s)")
