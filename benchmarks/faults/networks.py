"""The architectures, in two halves. Thresholds are set on one, and the other is scored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM

from benchmarks.faults.data import Data
from benchmarks.faults.training import Run

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SGD = partial(torch.optim.SGD, momentum=0.9)


def _standardised(run: Run) -> Run:
    mean, std = run.train[0].mean(), run.train[0].std()
    run.map_inputs(lambda x: (x - mean) / std)
    return run


def _dense(*widths: int) -> list[nn.Module]:
    return [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())][:-1]


def mlp(data: Data, source: str, size: int, widths: tuple[int, ...], **options: Any) -> Run:
    parts = data.images(source, size)
    net = nn.Sequential(nn.Flatten(), *_dense(parts[0][0][0].numel(), *widths, 10))
    return _standardised(Run(net, *parts, "3", "4", **options))


def cnn(data: Data, source: str, size: int, kernel: int, channels: tuple[int, int], **options: Any) -> Run:
    parts, layers = data.images(source, size), []
    for inputs, outputs in pairwise((parts[0][0].shape[1], *channels)):
        layers += [nn.Conv2d(inputs, outputs, kernel, padding="same"), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), *_dense(channels[-1] * (size // 4) ** 2, 96, 10))
    return _standardised(Run(net, *parts, "3", "4", **options))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_mlp(data: Data) -> Run:
    blocks = [Residual(nn.BatchNorm1d(64), *_dense(64, 64, 64)) for _ in range(4)]
    net = nn.Sequential(nn.Flatten(), nn.Linear(196, 64), *blocks, nn.Linear(64, 10))
    return _standardised(Run(net, *data.images("mnist", 14)))


def resnet(data: Data) -> Run:
    def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]

    layers: list[nn.Module] = []
    for inputs, width in ((3, 16), (16, 32)):
        block = Residual(*convolution(width, width), nn.ReLU(), *convolution(width, width))
        layers += [*convolution(inputs, width, 2), nn.ReLU(), block]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return _standardised(Run(net, *data.images("cifar", 16), optimizer=SGD, lr=0.05))


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, norm_first: bool) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(16, width) / 2)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": norm_first}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, ids: Tensor) -> Tensor:
        x, future = self.embed(ids) + self.positions, nn.Transformer.generate_square_subsequent_mask(16)
        for block in self.blocks:
            x = block(x, future, is_causal=True)
        return self.head(self.norm(x))


def gpt(data: Data, width: int, depth: int, norm_first: bool) -> Run:
    return Run(GPT(width, depth, norm_first), *data.text(16), "blocks.1.linear2", "blocks.1", lr=2e-3, batch_size=32)


class TwoViews(nn.Module):
    """SimSiam (Chen and He, 2021), with noise and dropped pixels as its augmentation."""

    def __init__(self, body: list[nn.Module], width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*body, nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 48))
        self.predictor = nn.Sequential(nn.Linear(48, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 48))

    def views(self, x: Tensor) -> list[Tensor]:
        noise = 0.3 if self.training else 0.0
        return [self.encoder(nn.functional.dropout(x, noise) + noise * torch.randn_like(x)) for _ in range(2)]


def siamese_loss(net: TwoViews, x: Tensor, _: Tensor, stops_gradient: bool = True) -> Tensor:
    views = net.views(x)
    targets = [view.detach() if stops_gradient else view for view in reversed(views)]
    return -sum(torch.cosine_similarity(net.predictor(v), t).mean() for v, t in zip(views, targets, strict=True))


def two_views(data: Data, source: str, size: int, body: Callable[[], list[nn.Module]]) -> Run:
    optimizer = partial(SGD, weight_decay=1e-3)
    run = Run(
        TwoViews(body(), 128), *data.images(source, size), loss=siamese_loss, optimizer=optimizer, lr=0.3, steps=240
    )
    return _standardised(run)


class Sentences(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = AutoModel.from_pretrained(MINILM), nn.Linear(384, 10)

    def forward(self, ids: Tensor) -> Tensor:
        real = ids > 0
        tokens = self.backbone(ids, attention_mask=real).last_hidden_state
        return self.head((tokens * real[..., None]).sum(1) / real.sum(1, keepdim=True))


def minilm(data: Data) -> Run:
    return Run(Sentences(), *data.queries(MINILM, range(10)), lr=5e-5, steps=24, batch_size=8)


def resnet18(data: Data) -> Run:
    backbone = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
    net = nn.Sequential()
    net.add_module("backbone", backbone)
    net.add_module("head", nn.Linear(512, 10))
    options = {"probe_size": 256}
    return _standardised(Run(net, *data.images("cifar", 32), lr=3e-4, steps=24, batch_size=16, options=options))


def distilgpt2(data: Data) -> Run:
    def loss(net: nn.Module, x: Tensor, _: Tensor) -> Tensor:
        return net(x, labels=x).loss

    net = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    return Run(net, *data.text(12, DISTILGPT2), loss=loss, lr=5e-5, steps=12, batch_size=4, options={"probe_size": 48})


Builder = Callable[[Data], Run]


@dataclass(frozen=True)
class Half:
    seed: int
    dense: Builder
    convolutional: Builder
    residual: Builder
    language: Builder
    self_supervised: Builder
    published: Builder
    published_language: Builder | None = None

    @property
    def on_mnist(self) -> Builder:
        return self.dense if self.dense.keywords["source"] == "mnist" else self.convolutional

    @property
    def on_cifar(self) -> Builder:
        return self.convolutional if self.on_mnist is self.dense else self.dense


HALVES = {
    "tuning": Half(
        seed=0,
        dense=partial(mlp, source="mnist", size=14, widths=(128, 128, 64)),
        convolutional=partial(cnn, source="cifar", size=16, kernel=3, channels=(12, 24), optimizer=SGD, lr=0.02),
        residual=residual_mlp,
        language=partial(gpt, width=48, depth=2, norm_first=True),
        self_supervised=partial(two_views, source="mnist", size=14, body=lambda: [nn.Flatten(), nn.Linear(196, 128)]),
        published=minilm,
    ),
    "scored": Half(
        seed=1000,
        dense=partial(mlp, source="cifar", size=12, widths=(192, 160, 128, 96), optimizer=SGD, lr=0.02),
        convolutional=partial(cnn, source="mnist", size=20, kernel=5, channels=(6, 16)),
        residual=resnet,
        language=partial(gpt, width=32, depth=3, norm_first=False),
        self_supervised=partial(
            two_views,
            source="cifar",
            size=12,
            body=lambda: [nn.Conv2d(3, 12, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(300, 128)],
        ),
        published=resnet18,
        published_language=distilgpt2,
    ),
}
