"""What a model gets wrong on the probe: the classes that it mixes up, and its hardest samples."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from lightning_geom.functional._audit import confused_classes
from lightning_geom.measurement.readings import confused_rows, hardest_rows
from lightning_geom.storage.audit import ConfusedPair, Example
from lightning_geom.storage.run import Run


def confused_pairs(
    given: Sequence[Hashable], predicted: Sequence[Hashable], name_of: Callable[[Any], str], most: int
) -> dict[tuple[Any, Any], ConfusedPair]:
    """Return the `most` pairs of classes that are taken for each other most often, by their labels."""
    sizes, counts = Counter(given), Counter(zip(given, predicted, strict=True))
    return {
        (a, b): ConfusedPair([name_of(a), name_of(b)], [counts[a, b], counts[b, a]], [sizes[a], sizes[b]])
        for a, b, _ in confused_classes(given, predicted)[:most]
    }


class Mistakes(NamedTuple):
    """Those of a run's last measurement.

    Attributes:
        descriptions: For each point of the map, which sample it is and what the model makes of it.
        wrong: How many of them are predicted wrongly, or None for a regression.
        hardest: By row of the map, the hardest first, with the sample itself if it was stored.
        of_pairs: For each of `pairs`, the stored ones among its worst mistakes, by row.
    """

    descriptions: list[str]
    wrong: int | None
    pairs: dict[tuple[Any, Any], ConfusedPair]
    hardest: dict[int, Example | None]
    of_pairs: dict[tuple[str, str], dict[int, Example]]


def mistakes(run: Run) -> Mistakes | None:
    """Return a run's mistakes, or None unless its last snapshot has a prediction for each sample."""
    if not run.history or not (last := run.history[-1]).by_sample:
        return None
    found = last.by_sample
    samples = [f"{'index' if found['is_indexed'] else 'probe sample'} {index}" for index in found["indices"]]
    stored = run.examples.samples if run.examples is not None and run.examples.step == last.step else {}
    hardest = {row: stored.get(row) for row in hardest_rows(last)}
    if "predicted" not in found:
        outcomes = [
            f"target {y:.4g}, error {-margin:.3g}" for y, margin in zip(last.colours, found["margins"], strict=True)
        ]
        return Mistakes([f"{a}: {b}" for a, b in zip(samples, outcomes, strict=True)], None, {}, hardest, {})

    def name_of(label: Any) -> str:
        return last.class_names.get(label, label)

    confused = confused_rows(last)
    pairs = list(zip(last.colours, found["predicted"], strict=True))
    outcomes = [
        name_of(own) + (", predicted rightly" if own == other else f", taken for {name_of(other)}")
        for own, other in pairs
    ]
    return Mistakes(
        descriptions=[f"{a}: {b}" for a, b in zip(samples, outcomes, strict=True)],
        wrong=sum(own != other for own, other in pairs),
        pairs=confused_pairs(last.colours, found["predicted"], name_of, len(confused)),
        hardest=hardest,
        of_pairs={pair: {row: stored[row] for row in rows if row in stored} for pair, rows in confused.items()},
    )
