"""One measurement against the bare forward pass, and the sketch against exact."""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.harness import Bench, Row
from lightning_geom import measure
from lightning_geom.experiments import initialisation, models
from lightning_geom.measurement.options import MAX_FEATURES
from lightning_geom.metrics._resolve import resolve_metrics
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.samples.sources import DEFAULT_BATCH_SIZE


def _against_forward(
    bench: Bench, name: str, net: nn.Module, size: int, count: int, limit: float, layers: list[str] | None = None
) -> Iterator[Row]:
    data = bench.data(32)
    small, labels = data.held_out(count)
    x = small if size == 32 else nn.functional.interpolate(small, size, mode="bilinear")
    net = net.to(bench.device).eval()

    @torch.no_grad()
    def bare(count: int = count) -> None:
        for batch in x[:count].split(DEFAULT_BATCH_SIZE):
            net(batch.to(bench.device))

    bench.reset_peak()
    bare(DEFAULT_BATCH_SIZE)
    before = bench.peak_gib()
    floor, ours = bench.race(5 if size == 32 else 1, bare, lambda: measure(net, (x, labels), layers=layers))
    extra = bench.peak_gib() - before
    yield Row(
        f"One measurement: {name}, {count:,} samples",
        f"{ours / floor:.2f}x ({ours:.3g} s against {floor:.3g} s), {extra:.2f} GiB more",
        f"{limit}x, 1 GiB",
        ours / floor <= limit and extra <= 1,
    )


def resnet(bench: Bench) -> Iterator[Row]:
    yield from _against_forward(bench, "ResNet-18 at 224 pixels", models.resnet18((3, 224, 224), 10), 224, 1024, 1.25)


def cifar_cnn(bench: Bench) -> Iterator[Row]:
    yield from _against_forward(bench, "`cifar_cnn`", bench.trained(), 32, 1024, 2.5)


def vgg(bench: Bench) -> Iterator[Row]:
    net = models.vgg19((3, 224, 224), 10)
    initialisation.he(net)
    relus = [f"features.{name}" for name, layer in net.features.named_children() if isinstance(layer, nn.ReLU)]
    yield from _against_forward(bench, "VGG-19 at 224 pixels, 16 ReLUs", net, 224, 256, 1.15, relus)


@torch.no_grad()
def sketch(bench: Bench) -> Iterator[Row]:
    net, (x, labels) = bench.trained(), bench.data().held_out(1024)
    sketched, exact = (measure(net, (x, labels), max_features=width) for width in (MAX_FEATURES, None))
    distances, gaps = [], {}
    for layer in sketched.sketched:
        rows = net[: 1 + list(dict(net.named_children())).index(layer)](x.to(bench.device)).flatten(1)
        folded = Sketch(MAX_FEATURES, seed=0).into(rows.new_empty(len(rows), MAX_FEATURES), rows)
        ratio = torch.cdist(folded.double(), folded.double()) / torch.cdist(rows.double(), rows.double())
        distances.append(float((ratio[tuple(torch.triu_indices(1024, 1024, 1))] - 1).square().mean().sqrt()))
        for name in (name for entry in resolve_metrics("default") for name in entry.logged if name != "cka_to_start"):
            ours, true = sketched.scalars[layer][name], exact.scalars[layer][name]
            gaps[name] = max(gaps.get(name, 0), abs(ours - true) / (1 if name == "knn_accuracy" else true))
    accuracy = gaps.pop("knn_accuracy")
    worst = max(gaps, key=gaps.__getitem__)
    yield Row(
        "The sketch against exact, trained `cifar_cnn`, worst layer",
        f"distances {max(distances):.2%} RMS; starred {gaps[worst]:.2%} (`{worst}`); accuracy {accuracy:.3f}",
        "1%; 2%; 0.02",
        max(distances) <= 0.01 and gaps[worst] <= 0.02 and accuracy <= 0.02,
    )
