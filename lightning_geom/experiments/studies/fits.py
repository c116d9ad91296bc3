"""Rates, read from measured curves."""

from typing import Any

import torch


def log_slope(x: Any, y: Any) -> float:
    """The exponent `a` of the least-squares fit `y = C x^a`."""
    covariance = torch.stack([torch.as_tensor(values, dtype=torch.float64).log() for values in (x, y)]).cov()
    return float(covariance[0, 1] / covariance[0, 0])
