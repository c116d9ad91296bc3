"""A study's numbers and rates, and the few claims that they decide."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, SupportsFloat

import torch

from lightning_geom.experiments.summary import print_table

HOLDS, FAILS, UNDEFINED = "holds", "does not hold", "not measured"


class Row(NamedTuple):
    """The source's claim is `measured <relation> predicted`, where `~` is "about". A row may have no claim."""

    quantity: str
    case: str
    measured: SupportsFloat
    relation: Literal["~", "<", "<=", ">", ">=", ""] = ""
    predicted: SupportsFloat | None = None


class Claim(NamedTuple):
    """What a source says, where it says so, the numbers that decide it by their headings, and the verdict."""

    words: str
    source: str
    numbers: Mapping[str, float]
    verdict: str


def _shortfall(row: Row) -> float:
    """Return by how much a row misses its relation, as a fraction of the prediction unless that is 0."""
    measured, predicted = float(row.measured), float(row.predicted or 0)
    excess = (measured - predicted) / (abs(predicted) or 1)
    return abs(excess) if row.relation == "~" else excess if "<" in row.relation else -excess


def judge(rows: Sequence[Row], words: str, source: str, quantity: str, case: str = "*", slack: float = 0.0) -> Claim:
    """Return a claim with the verdict of its worst row.

    Args:
        case: A glob for the rows of `quantity` that the claim is about.
        slack: By how much they may miss, as a fraction of the prediction.
    """
    own = [row for row in rows if row.relation and row.quantity == quantity and fnmatchcase(row.case, case)]
    if not own or any(math.isnan(_shortfall(row)) for row in own):
        return Claim(words, source, {}, UNDEFINED)
    worst = max(own, key=_shortfall)
    numbers = {"measured": float(worst.measured), "claimed": float(worst.predicted or 0)}
    holds = _shortfall(worst) < slack if worst.relation in ("<", ">") else _shortfall(worst) <= slack
    within = f" to {slack:.0%}" if slack and numbers["claimed"] else ""
    return Claim(words, source, numbers, HOLDS + within if holds else FAILS)


def print_claims(title: str, claims: Sequence[Claim]) -> None:
    headings = list(dict.fromkeys(heading for claim in claims for heading in claim.numbers))

    def cells(claim: Claim) -> list[str]:
        numbers = [f"{claim.numbers[heading]:.3g}" if heading in claim.numbers else "" for heading in headings]
        return [claim.words, claim.source, *numbers, claim.verdict]

    print_table(title, ["claim", "source", *headings, "verdict"], map(cells, claims))


def log_slope(x: Any, y: Any) -> float:
    """The exponent `a` of the least-squares fit `y = C x^a`."""
    covariance = torch.stack([torch.as_tensor(values, dtype=torch.float64).log() for values in (x, y)]).cov()
    return float(covariance[0, 1] / covariance[0, 0])
