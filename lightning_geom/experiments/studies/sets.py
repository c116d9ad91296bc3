"""The paper's two data models on the unit sphere, where its theorems are stated, and its random layer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_geom import init_gaussian, theory
from lightning_geom.experiments import synthetic
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.studies.options import check_counts


class ModelSet(NamedTuple):
    """Samples, the projection on the set they came from, and the formula for its mean width with constant 1."""

    points: Tensor
    project: Callable[[Tensor], Tensor]
    width: Tensor


def model_sets(samples: int, features: int, dimension: int, parts: int, seed: int) -> dict[str, ModelSet]:
    """`parts` Gaussians of `dimension`, and combinations of `dimension` out of `parts` atoms."""
    check_counts(4, samples=samples)
    check_counts(features=features, dimension=dimension, parts=parts)
    if dimension >= min(features, parts):
        raise UsageError(f"study.features and study.parts must exceed every dimension, and one is {dimension}.")
    gmm = synthetic.gmm(samples, features, dimension, parts, seed)
    sparse = synthetic.sparse(samples, features, dimension, parts, seed=seed)
    return {
        "gmm": ModelSet(
            nn.functional.normalize(gmm.points),
            partial(synthetic.project_on_subspaces, basis=gmm.basis),
            theory.gmm_width(dimension, parts),
        ),
        "sparse": ModelSet(
            nn.functional.normalize(sparse.points),
            partial(synthetic.project_on_atoms, dictionary=sparse.basis, sparsity=dimension),
            theory.sparse_width(dimension, parts),
        ),
    }


def gaussian_weight(units: int, inputs: int) -> Tensor:
    """A new `units` x `inputs` matrix with `N(0, 1 / units)` entries, seeded from the global generator."""
    layer = nn.utils.skip_init(nn.Linear, inputs, units, bias=False)
    init_gaussian(layer, seed=int(torch.randint(2**31, ())))
    weight: Tensor = layer.weight.detach()
    return weight
