"""Spoil the digits with wrong labels, duplicates and leaks, audit them, and train on what is left."""

import torch
from classifier import digits, fit, small_mlp
from lightning.pytorch import seed_everything
from torch import Tensor

from lightning_geom import audit


def accuracy_after_training(x: Tensor, y: Tensor, test_x: Tensor, test_y: Tensor) -> float:
    fit(net := small_mlp(), x, y, 100)
    return float((net(test_x).argmax(1) == test_y).float().mean())


def main() -> dict[str, float]:
    seed_everything(0)
    x, y = digits()
    order = torch.randperm(len(y))
    train, test = torch.cat([order[:1200], order[:30]]), torch.cat([order[1200:], order[100:120]])
    labels = y[train].where(torch.rand(len(train)) > 0.2, torch.randint(10, train.shape))

    fit(net := small_mlp(), x[train], labels, 5)  # Too briefly to memorise the labels.
    data = {"train": (x[train], labels), "test": (x[test], y[test])}
    result = audit(net, data, dirpath="outputs/clean-data", show_fn=lambda batch, index: batch[0][index].view(8, 8))
    print(result)

    keep = result.keep()
    kept, held_out = keep["train"], test[keep["test"]]
    scores = {
        "as given": accuracy_after_training(x[train], labels, x[held_out], y[held_out]),
        "cleaned": accuracy_after_training(x[train][kept], labels[kept], x[held_out], y[held_out]),
    }
    print(f"Kept {len(kept)} of {len(train)} training samples and {len(held_out)} of {len(test)} test samples:", scores)
    return scores


if __name__ == "__main__":
    main()
