"""Label each pixel of ink with its digit's class, in pictures of four digits, and follow the pixels."""

import sys

from following import Model, fit, pictures, show
from lightning.pytorch import seed_everything
from torch import Tensor, nn

from lightning_geom import GeometryMonitor


def block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5, stride, 2), nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(Model):
    def __init__(self) -> None:
        super().__init__()
        self.fine, self.middle, self.coarse = block(1, 8, 2), block(8, 16, 2), block(16, 32, 1)
        self.head = nn.Sequential(nn.Conv2d(32, 10, 1), nn.Upsample(scale_factor=4))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.coarse(self.middle(self.fine(x))))

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(x), labels, ignore_index=255)

    def score(self, x: Tensor, labels: Tensor) -> Tensor:
        return (self(x).argmax(1) == labels)[labels != 255].float().mean()


def mosaics(maps: Tensor) -> Tensor:
    return maps[: len(maps) // 4 * 4].view(-1, 2, 2, 14, 14).transpose(2, 3).reshape(-1, 28, 28)


def main(mnist_root: str | None = None, steps: int = 80) -> list[list[float]]:
    seed_everything(0)
    x, y = pictures(mnist_root)
    labels = y.view(-1, 1, 1, 1).where(x > 0.3, 255)
    monitor = GeometryMonitor(points="tokens", every_n_steps=steps // 8, dirpath="outputs/segmentation", report=False)
    fit(model := Segmenter(), (mosaics(x)[:, None], mosaics(labels)), monitor, steps)
    return show(model, "accuracy on pixels of ink", monitor, "knn_accuracy", ["fine.2", "middle.2", "coarse.2"])


if __name__ == "__main__":
    main(*sys.argv[1:2], steps=240)
