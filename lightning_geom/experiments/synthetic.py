"""The paper's two data models, inside the unit ball."""

from typing import NamedTuple

import torch
from torch import Tensor


class Drawn(NamedTuple):
    """`basis` is the L x n x k orthonormal subspaces of a mixture, or the n x L dictionary of unit atoms."""

    points: Tensor
    labels: Tensor
    basis: Tensor


def _into_ball(points: Tensor) -> Tensor:
    return points / points.norm(dim=1).max()


def gmm(samples: int, features: int, dimension: int, components: int, seed: int = 0) -> Drawn:
    """`components` Gaussians, each centred at the origin in its own random subspace of `dimension`."""
    if not (1 <= dimension <= features and components >= 1 and samples >= 1):
        raise ValueError("A mixture needs 1 <= dimension <= features, and at least one component and sample.")
    generator = torch.Generator().manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(components, features, dimension, generator=generator)).Q
    labels = torch.randint(components, (samples,), generator=generator)
    coefficients = torch.randn(samples, dimension, 1, generator=generator)
    return Drawn(_into_ball((basis[labels] @ coefficients)[..., 0]), labels, basis)


def sparse(samples: int, features: int, sparsity: int, atoms: int, classes: int = 10, seed: int = 0) -> Drawn:
    """Gaussian combinations of `sparsity` atoms. The class is the strongest atom's number modulo `classes`."""
    if not (1 <= sparsity <= atoms and min(samples, features, classes) >= 1):
        raise ValueError("Sparse data need 1 <= sparsity <= atoms, and at least one sample, feature and class.")
    generator = torch.Generator().manual_seed(seed)
    dictionary = torch.nn.functional.normalize(torch.randn(features, atoms, generator=generator), dim=0)
    support = torch.rand(samples, atoms, generator=generator).topk(sparsity).indices
    codes = torch.zeros(samples, atoms).scatter_(1, support, torch.randn(samples, sparsity, generator=generator))
    return Drawn(_into_ball(codes @ dictionary.T), codes.abs().argmax(1) % classes, dictionary)


def project_on_subspaces(points: Tensor, basis: Tensor) -> Tensor:
    """Each row's nearest point in the union of a mixture's subspaces."""
    coefficients = points @ basis
    nearest = coefficients.norm(dim=2).argmax(0)
    return (basis[nearest] @ coefficients[nearest, torch.arange(len(points)), :, None])[..., 0]


def project_on_atoms(points: Tensor, dictionary: Tensor, sparsity: int) -> Tensor:
    """Each row as a combination of `sparsity` atoms, by orthogonal matching pursuit: the exact search is NP-hard."""
    support = torch.empty(len(points), 0, dtype=torch.long)
    fitted = torch.zeros_like(points)
    for _ in range(sparsity):
        scores = ((points - fitted) @ dictionary).abs().scatter(1, support, -1)
        support = torch.cat([support, scores.argmax(1, keepdim=True)], 1)
        span = torch.linalg.qr(dictionary.T[support].mT).Q
        fitted = (span @ (span.mT @ points[..., None]))[..., 0]
    return fitted
