"""Pretrain on the ten digits, go on with odd against even, and see which layers lose the ten classes."""

from classifier import digits, fit, small_mlp
from lightning.pytorch import seed_everything
from torch import nn

from lightning_geom import GeometryMonitor


def main() -> GeometryMonitor:
    seed_everything(0)
    (x, y), net = digits(), small_mlp()
    fit(net, x[:1200], y[:1200], 10)
    net.head = nn.Linear(128, 2)
    monitor = GeometryMonitor(
        extra_probes={"digits": (x[1200:], y[1200:])}, every_n_epochs=10, dirpath="outputs/forgetting"
    )
    fit(net, x[:1200], y[:1200] % 2, 40, monitor, lr=0.01)
    history = monitor.probes["digits"].history
    for snapshot in (history[0], history[-1]):
        print(
            snapshot.step, *(f"{layer} {row['knn_accuracy']:.2f}" for layer, row in snapshot.scalars.items()), sep="   "
        )
    return monitor


if __name__ == "__main__":
    main()
