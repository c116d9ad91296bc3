"""Train a small GPT on characters, and follow how well each block's tokens already tell the next one."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from following import Model, fit, show
from lightning.pytorch import seed_everything
from torch import Tensor, nn

from lightning_geom import GeometryMonitor

LENGTH, WIDTH = 32, 64


class GPT(Model):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH) / 2)
        block = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, **block) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, ids: Tensor) -> Tensor:
        x, future = self.embed(ids) + self.positions, nn.Transformer.generate_square_subsequent_mask(LENGTH, ids.device)
        for block in self.blocks:
            x = block(x, future, is_causal=True)
        return self.head(self.norm(x))

    def loss(self, ids: Tensor, following: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(ids).flatten(0, 1), following.flatten())

    def score(self, ids: Tensor, following: Tensor) -> Tensor:
        return (self(ids).argmax(2) == following).float().mean()


def main(text: str | None = None, steps: int = 400) -> list[list[float]]:
    seed_everything(0)
    data = Path(text).read_bytes() if text else " ".join(" ".join(topics.values()).split()).encode()
    windows = torch.tensor(list(data)).unfold(0, LENGTH + 1, LENGTH)
    monitor = GeometryMonitor(points="tokens", every_n_steps=steps // 8, dirpath="outputs/small-gpt", report=False)
    fit(model := GPT(), (windows[:, :-1], windows[:, 1:]), monitor, steps)
    return show(model, "accuracy of the next character", monitor, "knn_accuracy", ["input", "blocks.0", "norm"])


if __name__ == "__main__":
    main(*sys.argv[1:2], steps=1600)
