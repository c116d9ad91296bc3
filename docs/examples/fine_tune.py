"""Pretrain on the digits 0 to 4, fine-tune on 5 to 9 with the first layer frozen, and see which layers move."""

from classifier import digits, fit, small_mlp
from lightning.pytorch import seed_everything

from lightning_geom import GeometryMonitor


def main() -> GeometryMonitor:
    seed_everything(0)
    (x, y), net = digits(), small_mlp()
    fit(net, x[y < 5], y[y < 5], 10)
    net.linear1.requires_grad_(False)
    monitor = GeometryMonitor(random_baseline=True, every_n_epochs=2, dirpath="outputs/fine-tune")
    fit(net, x[y >= 5], y[y >= 5], 10, monitor)
    for layer, now in monitor.history[-1].scalars.items():
        random = monitor.baseline.scalars[layer]
        print(f"{layer:10} cka_to_start {now['cka_to_start']:.3f} (a random network has {random['cka_to_start']:.3f})")
    return monitor


if __name__ == "__main__":
    main()
