"""Train on 300 digits with a third of their labels wrong, and see from which layer on they are memorised."""

import torch
from classifier import digits, fit, small_mlp
from lightning.pytorch import seed_everything

from lightning_geom import GeometryMonitor


def main() -> GeometryMonitor:
    seed_everything(0)
    x, y = digits()
    y = y.where(torch.rand(len(y)) < 2 / 3, torch.randint(10, y.shape))
    options = {"every_n_epochs": 40, "dirpath": "outputs/overfitting"}
    monitor = GeometryMonitor(probe=(x[300:600], y[300:600]), extra_probes={"train": "train"}, **options)
    fit(small_mlp(), x[:300], y[:300], 200, monitor)
    for name, history in (("training", monitor.probes["train"].history), ("held out", monitor.history)):
        print(name, *(f"{layer} {row['knn_accuracy']:.2f}" for layer, row in history[-1].scalars.items()), sep="   ")
    return monitor


if __name__ == "__main__":
    main()
