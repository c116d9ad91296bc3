"""Flip a tenth of the labels, train, and see how well `BoundaryScan`'s score finds them."""

import argparse
import csv

import torch
from classifier import digits, fit, small_mlp
from lightning.pytorch import seed_everything
from sklearn.metrics import roc_auc_score
from torch import nn
from torchvision.datasets import MNIST

from lightning_geom import BoundaryScan
from lightning_geom.experiments.models import mnist_cnn


def main(mnist_root: str | None = None) -> dict[str, float]:
    seed_everything(0)
    if mnist_root:
        mnist = MNIST(mnist_root)
        x, y, net, epochs = mnist.data[:, None] / 255 - 0.13, mnist.targets, mnist_cnn((1, 28, 28), 10), 3
    else:
        (x, y), net, epochs = digits(), small_mlp(), 10
    flipped = torch.randperm(len(y)) < len(y) // 10
    y = torch.where(flipped, (y + torch.randint(1, 10, y.shape)) % 10, y)

    scan = BoundaryScan(dirpath="outputs/wrong-labels")
    fit(net, x, y, epochs, scan)

    with (scan.dirpath / "boundary_points.csv").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["index"]))
    with torch.no_grad():
        loss = nn.functional.cross_entropy(torch.cat([net(part) for part in x.split(500)]), y, reduction="none")
    rankings = {
        "score": [float(row["score"]) for row in rows],
        "per-sample loss": loss,
        "farthest / closest": [float(r["farthest_intra_distance"]) / float(r["closest_inter_distance"]) for r in rows],
    }
    results = {name: roc_auc_score(flipped, values) for name, values in rankings.items()}
    for name, auroc in results.items():
        print(f"AUROC of {name}: {auroc:.4f}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", metavar="ROOT", help="use the MNIST under ROOT instead of the small digits")
    main(parser.parse_args().mnist)
