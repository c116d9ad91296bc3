"""Comparing two models' layers on one probe."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._spectrum import GramOnly, cka
from lightning_geom.measurement.layers.memory import REMEDY, snapshot_needs
from lightning_geom.measurement.options import Options, check_module, reject_unknown
from lightning_geom.probing.data import given_data
from lightning_geom.probing.options import MAX_FEATURES, MAX_MEMORY_GIB, PROBE_SIZE, ForwardFn, Layers
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.reading.batch_norm import new_batch_norms
from lightning_geom.probing.reading.masks import MaskFn
from lightning_geom.probing.reading.pooling import Pooling
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.probing.samples.sources import check_data
from lightning_geom.runtime.faults import Faults
from lightning_geom.runtime.wrappers import local_runtime

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Comparison:
    """How alike the layers of two models are.

    Attributes:
        cka: Unbiased linear CKA, with a row for each of `first_layers` and a column for each of `second_layers`.
            It is 1 for a rotation with scaling, about 0 for unrelated features, and NaN for a constant layer.
        samples: How many samples it is computed on.
    """

    cka: Tensor
    first_layers: list[str]
    second_layers: list[str]
    samples: int

    def figure(self) -> "Figure":
        """Draw `cka` as a heat map."""
        from lightning_geom.reporting.plots.depth import similarity_map

        return similarity_map(self.cka.numpy(), self.first_layers, self.second_layers)


def _grams(model: nn.Module, data: Any, options: Options, probe: Probe | None) -> tuple[dict[str, GramOnly], Probe]:
    """Return each layer's Gram matrix in host memory, and the samples. They are drawn unless `probe` has them."""
    check_module(model)
    runtime = local_runtime(model)
    options.check_model(runtime.model)
    probe_data = given_data(data, options, runtime.ranks, "`data`")
    reader = ProbeReader(runtime, probe_data, options, partial(snapshot_needs, options), Faults().note, probe)
    # Both models' matrices are held at once, in float64.
    options.check_memory(2 * len(reader.plan.layers) * 8 * reader.probe.size**2, REMEDY)
    reader.check_memory(REMEDY)
    rows = reader.all_rows(new_batch_norms(runtime.model, also_in_eval_mode=not runtime.model.training))
    with full_precision():
        return {name: GramOnly(PointCloud(x).gram.cpu().double()) for name, x in rows.items()}, reader.probe


def compare(
    first: nn.Module,
    second: nn.Module,
    data: Any,
    *,
    layers: Layers = None,
    second_layers: Layers = None,
    probe_size: int = PROBE_SIZE,
    forward_fn: ForwardFn | None = None,
    mask_fn: MaskFn | None = None,
    pooling: Pooling = None,
    max_features: int | None = MAX_FEATURES,
    max_memory_gib: float = MAX_MEMORY_GIB,
    seed: int = 0,
    **unknown: Any,
) -> Comparison:
    """Compare every layer of one model with every layer of another by CKA, on the same samples.

    Each model runs in evaluation mode on its own device, and is left as it was. The options are those of `measure`.

    Args:
        first: Any module.
        second: One that takes the same batches.
        data: A batch such as `(x, y)`, a Dataset or a DataLoader.
        layers: Those of both models. By default they are chosen for each.
        second_layers: Those of the second model, if they are others.

    Returns:
        The matrix with the names of its rows and columns.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> result = compare(model, model, torch.randn(100, 8))
        >>> result.first_layers, result.cka.diagonal().round(decimals=4).tolist()
        (['input', '1'], [1.0, 1.0])
    """
    reject_unknown(compare, unknown)
    check_data(data, "`data`")
    options = Options(
        layers=layers,
        probe_size=probe_size,
        forward_fn=forward_fn,
        mask_fn=mask_fn,
        pooling=pooling,
        max_features=max_features,
        max_memory_gib=max_memory_gib,
        seed=seed,
        looks_for_mistakes=False,
    )
    ours, probe = _grams(first, data, options, None)
    if second_layers is not None:
        options = replace(options, layers=second_layers)
    theirs, second_probe = _grams(second, data, options, probe)
    if second_probe.size != probe.size:
        raise ProbeError("The two models need other batches, which gave other samples. Pass one batch as `data`.")
    with full_precision():
        matrix = torch.stack([torch.stack([cka(a, b) for b in theirs.values()]) for a in ours.values()])
    return Comparison(matrix, list(ours), list(theirs), probe.size)
