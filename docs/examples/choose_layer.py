"""Rank layers by `knn_accuracy`, and check that ranking against linear probes trained on each."""

import argparse
from pathlib import Path

import torch
from classifier import digits, fit, small_mlp
from lightning.pytorch import seed_everything
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from lightning_geom import measure

Data = tuple[Tensor, Tensor]


def cifar10(folder: Path, checkpoint: Path) -> tuple[nn.Sequential, Data, Data]:
    """A `cifar_cnn` that `train.py` trained, with 5,000 training and 2,000 test images."""
    from lightning_geom.experiments import datamodule, image_folder, initialisation, models

    data = datamodule.Data(image_folder.image_folder(folder, 32), 32, "mean_image")
    net, train = models.cifar_cnn(data.shape, data.classes), data.splits.train
    initialisation.checkpoint(net, str(checkpoint))
    return net, (data.prepare(train.inputs[::10]), torch.tensor(train.targets[::10])), data.held_out(2000)


@torch.no_grad()
def linear_probe(net: nn.Sequential, layer: str, train: Data, test: Data) -> float:
    front = net[: ["input", *dict(net.named_children())].index(layer)]
    features = [torch.cat([front(part).flatten(1) for part in x.split(250)]).numpy() for x, _ in (train, test)]
    probe = make_pipeline(StandardScaler(copy=False), LogisticRegression(C=0.01, max_iter=200, tol=1e-3))
    return probe.fit(features[0], train[1]).score(features[1], test[1])


def main(folder: Path | None = None, checkpoint: Path | None = None) -> dict[str, tuple[float, float]]:
    seed_everything(0)
    if folder and checkpoint:
        net, train, test = cifar10(folder, checkpoint)
    else:
        (x, y), net = digits(), small_mlp()
        train, test = (x[:1200], y[:1200]), (x[1200:], y[1200:])
        fit(net, *train, 10)
    snapshot = measure(net, test, metrics=["knn_accuracy"])
    scores = {
        layer: (values["knn_accuracy"], linear_probe(net.eval(), layer, train, test))
        for layer, values in snapshot.scalars.items()
    }
    for layer, (knn, probe) in scores.items():
        print(f"{layer:8} knn_accuracy {knn:.3f}   linear probe {probe:.3f}")
    print(f"Spearman correlation: {spearmanr(*zip(*scores.values(), strict=True)).statistic:.2f}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", nargs=2, type=Path, default=[], metavar=("IMAGE_FOLDER", "CHECKPOINT"))
    main(*parser.parse_args().cifar10)
