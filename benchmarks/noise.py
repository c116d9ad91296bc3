"""The standard errors that the report states, against the spread between disjoint probes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Bench, Row
from lightning_geom import measure
from lightning_geom.reporting.noise import WITH_KNOWN_NOISE, standard_error

_PROBES = 19
_SIZE = 512


def noise(bench: Bench) -> Iterator[Row]:
    net, (x, labels) = bench.trained(), bench.data().held_out(_PROBES * _SIZE)
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    # An image folder is sorted by class.
    for indices in torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).split(_SIZE):
        snapshot = measure(net, (x[indices], labels[indices]))
        for layer, scalars in (snapshot.scalars | {"output": snapshot.output}).items():
            for quantity in scalars.keys() & set(WITH_KNOWN_NOISE) - {"cka_to_start"}:
                values[quantity][layer].append(scalars[quantity])
    for quantity, layers in sorted(values.items()):
        ratios = {
            layer: np.std(own, ddof=1) / standard_error(quantity, float(np.mean(own)), _SIZE)
            for layer, own in layers.items()
            if np.std(own) > 0
        }
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            yield Row(
                f"Spread of `{quantity}` between {_PROBES} probes of {_SIZE}, over its stated standard error",
                f"{min(ratios.values()):.2f} to {ratios[worst]:.2f} ({worst})",
            )
