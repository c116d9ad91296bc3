"""One measurement against the work that it cannot avoid."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import lightning_geom
from benchmarks.harness import Bench, Row, deep_network
from lightning_geom.experiments import initialisation, models


def _against(
    bench: Bench, work: str, floor: Callable[[], Any], net: nn.Module, data: Any, limit: float, **options: Any
) -> Iterator[Row]:
    """A later measurement, as in training, beside a whole `measure`, which also studies the model and the input."""
    bench.reset_peak()
    floor()
    before = bench.peak_gib()
    works = {"first": partial(lightning_geom.measure, net, data, **options)}
    if hasattr(lightning_geom, "Tracker"):
        works["later"] = lightning_geom.Tracker(net, data, **options).measure
        works["later"]()
    least, *times = bench.race(3, floor, *works.values())
    ratios = [f"{which} {time / least:.2f}x ({time:.3g} s)" for which, time in zip(works, times, strict=True)]
    measured = f"{', '.join(ratios)}, against {least:.3g} s; {bench.peak_gib() - before:.2f} GiB more"
    yield Row(work, measured, f"{limit}x", max(times) / least <= limit)


def _fastest_pass(bench: Bench, net: nn.Module, x: Tensor) -> tuple[Callable[[], None], int]:
    """The bare forward pass at its best batch size."""

    @torch.no_grad()
    def forward(size: int, count: int | None = None) -> None:
        for batch in x[:count].split(size):
            net(batch.to(bench.device))

    sizes, count = ((2, 4, 8, 16, 64), 64) if bench.device.type == "cpu" else ((64, 256), 256)
    times = bench.race(2, *(partial(forward, size, count) for size in sizes))
    best = sizes[times.index(min(times))]
    return partial(forward, best), best


def _against_forward(
    bench: Bench, name: str, net: nn.Module, data: tuple[Tensor, ...], limit: float, **options: Any
) -> Iterator[Row]:
    forward, size = _fastest_pass(bench, net.to(bench.device).eval(), data[0])
    work = f"{name}, {len(data[0]):,} samples, over the forward pass in batches of {size}"
    yield from _against(bench, work, forward, net, data, limit, **options)


def _large_images(bench: Bench, count: int) -> tuple[Tensor, Tensor]:
    small, labels = bench.data().held_out(count)
    return nn.functional.interpolate(small, 224, mode="bilinear").contiguous(), labels


def layers(bench: Bench) -> Iterator[Row]:
    net, data = deep_network(bench.device)
    rows, out = data[0].to(bench.device), torch.empty(1024, 1024, device=bench.device)

    def products() -> None:
        for _ in range(16):
            torch.mm(rows, rows.T, out=out)

    yield from _against(bench, "16 layers of width 256, over their Gram products", products, net, data, 12)


def cifar_cnn(bench: Bench) -> Iterator[Row]:
    yield from _against_forward(bench, "`cifar_cnn`", bench.trained(), bench.data().held_out(1024), 1.6)


def _with_statistics(net: nn.Module, x: Tensor) -> nn.Module:
    """As after some training, so that no measurement has to estimate BatchNorm's statistics."""
    torch.optim.swa_utils.update_bn([x[:16]], net)
    return net


def resnet(bench: Bench) -> Iterator[Row]:
    data, limit = _large_images(bench, 256), 1.15 if bench.device.type == "cpu" else 2
    net = _with_statistics(models.resnet18((3, 224, 224), 10), data[0])
    yield from _against_forward(bench, "ResNet-18 at 224 pixels", net, data, limit)


def vgg(bench: Bench) -> Iterator[Row]:
    net = models.vgg19((3, 224, 224), 10)
    initialisation.he(net)
    relus = [f"features.{name}" for name, layer in net.features.named_children() if isinstance(layer, nn.ReLU)]
    yield from _against_forward(
        bench, "VGG-19 at 224 pixels, 16 ReLUs", net, _large_images(bench, 64), 1.15, layers=relus
    )


def language_model(bench: Bench) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    ids = torch.randint(net.config.vocab_size, (256, 128), generator=torch.Generator().manual_seed(0))
    yield from _against_forward(bench, "distilgpt2 with its head, 128 tokens", net, (ids,), 1)
