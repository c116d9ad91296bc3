"""What the report and the loggers show of samples: the probe's hardest, a scan's and an audit's."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Example:
    """A sample. `label` is its class's name, and `png` or `jpeg` its picture in base64.

    `reason` says why it is dropped at the default threshold. It is "" for a sample that is kept, and None if unknown.
    """

    index: int
    label: str
    png: str | None = None
    text: str | None = None
    file: str | None = None
    split: str = ""
    jpeg: str | None = None
    reason: str | None = None


@dataclass
class ProbeExamples:
    """The probe's hardest and most confused samples at one `step`, by their row of the map."""

    step: int
    samples: dict[int, Example]


@dataclass
class HardSample:
    score: float
    sample: Example
    closest_inter: Example
    farthest_intra: Example


@dataclass
class Hardest:
    """The top of a `BoundaryScan`."""

    layer: str
    step: int
    scanned: int
    samples: list[HardSample]


@dataclass
class DoubtfulLabel:
    probability: float
    sample: Example
    suggested: str
    neighbours: list[Example]


@dataclass
class ClosePair:
    """Two samples of a group of `size` copies, and some `more`. `score` is None for equal samples.

    A pair that is not flagged only shows the top of the ranking.
    """

    score: float | None
    is_flagged: bool
    sample: Example
    other: Example
    more: list[Example] = field(default_factory=list)
    size: int = 2


@dataclass
class ConfusedPair:
    """`counts` are those of the samples of each class that look like the other, and `sizes` those of all."""

    names: list[str]
    counts: list[int]
    sizes: list[int]


@dataclass
class SplitCounts:
    """`label_errors` is None if the labels were not checked. Unless `is_judged`, there may be many more."""

    name: str
    samples: int
    label_errors: int | None
    duplicates: int
    leaks: int
    left_out: int
    is_judged: bool = True
    dropped: int | None = None


@dataclass
class Band:
    """`count` labels have a probability of being wrong above `low`, up to `high`."""

    low: float
    high: float
    count: int


@dataclass
class Drop:
    """A sample that is dropped at the thresholds from `start` up to, but without, `end`."""

    split: str
    index: int | str
    file: str
    reason: str
    start: float
    end: float


@dataclass
class AuditSummary:
    """The counts of an audit, and some samples of each of its rankings.

    Attributes:
        subject: Sentences on the data and the model.
        groups: The number of groups of copies, as "duplicates" and "leaks".
        drops: For all thresholds from 0.5, if they were stored.
        training: The split that loses its doubtful labels.
    """

    layers: list[str]
    splits: list[SplitCounts]
    notes: list[str] = field(default_factory=list)
    labels: list[DoubtfulLabel] = field(default_factory=list)
    confused: list[ConfusedPair] = field(default_factory=list)
    duplicates: list[ClosePair] = field(default_factory=list)
    leaks: list[ClosePair] = field(default_factory=list)
    subject: list[str] = field(default_factory=list)
    bands: list[Band] = field(default_factory=list)
    groups: dict[str, int] = field(default_factory=dict)
    drops: list[Drop] | None = None
    training: str = ""


def decode_hardest(data: dict[str, Any]) -> Hardest:
    roles = ("sample", "closest_inter", "farthest_intra")
    samples = [HardSample(float(row["score"]), *(Example(**row[role]) for role in roles)) for row in data["samples"]]
    return Hardest(str(data["layer"]), int(data["step"]), int(data["scanned"]), samples)


def decode_examples(data: dict[str, Any]) -> ProbeExamples:
    return ProbeExamples(int(data["step"]), {int(row): Example(**each) for row, each in data["samples"].items()})


def _decode_pair(row: dict[str, Any]) -> ClosePair:
    sample, other, *more = (Example(**each) for each in (row["sample"], row["other"], *row.get("more", ())))
    return ClosePair(row["score"], bool(row["is_flagged"]), sample, other, more, int(row.get("size", 2)))


def _decode_label(row: dict[str, Any]) -> DoubtfulLabel:
    neighbours = [Example(**each) for each in row["neighbours"]]
    return DoubtfulLabel(float(row["probability"]), Example(**row["sample"]), str(row["suggested"]), neighbours)


def decode_audit(data: dict[str, Any]) -> AuditSummary:
    return AuditSummary(
        layers=list(map(str, data["layers"])),
        splits=[SplitCounts(**row) for row in data["splits"]],
        notes=list(map(str, data["notes"])),
        labels=list(map(_decode_label, data["labels"])),
        confused=[ConfusedPair(**row) for row in data["confused"]],
        duplicates=list(map(_decode_pair, data["duplicates"])),
        leaks=list(map(_decode_pair, data["leaks"])),
        subject=list(map(str, data.get("subject", ()))),
        bands=[Band(**row) for row in data.get("bands", ())],
        groups=dict(data.get("groups", {})),
        drops=None if data.get("drops") is None else [Drop(**row) for row in data["drops"]],
        training=str(data.get("training", "")),
    )
