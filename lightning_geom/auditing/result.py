"""What an audit returns, prints and stores."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning_geom._errors import counted
from lightning_geom.auditing.cleaning import Table, reasons
from lightning_geom.functional._audit import Confusion
from lightning_geom.functional._memorising import FLAGGED
from lightning_geom.storage.audit import AuditSummary, ClosePair, Example, SplitCounts, decode_audit
from lightning_geom.storage.files import Location, csv_text, replace_file, shown
from lightning_geom.storage.reader import SAMPLES, write_audit

_PRINTED = 5
_PRINTED_CHARACTERS = 70


def _named(example: Example) -> str:
    text = " ".join((example.file or example.text or "").split())
    shown = text if len(text) <= _PRINTED_CHARACTERS else f"{text[: _PRINTED_CHARACTERS - 1]}…"
    return f"{example.split}[{example.index}]" + (f" {shown!r}" if shown else "")


def _count_line(split: SplitCounts, is_first: bool) -> str:
    parts = [] if split.label_errors is None else [counted(split.label_errors, "likely label error")]
    if not split.is_judged:
        parts = ["labels could not be judged" + (f" ({split.label_errors:,} stand out)" if split.label_errors else "")]
    parts += [counted(split.duplicates, "duplicate"), *([] if is_first else [counted(split.leaks, "leak")])]
    parts += [f"{split.left_out} left out"] if split.left_out else []
    parts += [f"{split.dropped:,} to drop"] if split.dropped else []
    return f"  {split.name}: {split.samples:,} samples, {', '.join(parts)}"


def _count_lines(summary: AuditSummary) -> list[str]:
    counts = [_count_line(split, is_first=number == 0) for number, split in enumerate(summary.splits)]
    return [f"Audit at {', '.join(summary.layers)}", *counts]


def _pair_lines(title: str, pairs: list[ClosePair]) -> list[str]:
    flagged = [
        f"  {_named(pair.sample)} and {_named(pair.other)}" + (f", of a group of {pair.size}" if pair.size > 2 else "")
        for pair in pairs
        if pair.is_flagged
    ]
    return [title, *flagged[:_PRINTED]] if flagged else []


@dataclass(repr=False, eq=False)
class Audit:
    """What an audit found. `print` shows its counts and the first few of each kind.

    Attributes:
        samples: Columns of equal length, with a row for each sample: by split, and then by index.
        confused_classes: Pairs of labels with the number of samples that are taken for the other, the most first.
        summary: What the report shows.
        dirpath: Where the files are, if any were written.
    """

    samples: Table
    confused_classes: list[Confusion]
    summary: AuditSummary
    dirpath: Any = None

    def keep(self, threshold: float | None = None) -> dict[str, list[Any]]:
        """Return, for each split, the indices of the samples to keep. No file is touched.

        One sample of each group of copies stays: in the training split or else the earliest, the one whose label is
        likeliest right. Unreadable samples go, and so do the training samples whose label is probably wrong.

        Args:
            threshold: A label goes if its probability of being wrong is above this. By default 0.5, and 1 keeps all.
        """
        threshold = FLAGGED if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise ValueError(f"`threshold` is a probability, so it must be from 0 to 1, got {threshold!r}.")
        kept: dict[str, list[Any]] = {split: [] for split in self.samples["split"]}
        for row, reason in enumerate(reasons(self.samples, threshold)):
            if not reason:
                kept[self.samples["split"][row]].append(self.samples["index"][row])
        return kept

    def __repr__(self) -> str:
        summary = self.summary
        lines = _count_lines(summary)
        if summary.confused:
            pairs = [f"{' and '.join(pair.names)} ({sum(pair.counts)})" for pair in summary.confused[:_PRINTED]]
            lines.append(f"Most confused: {', '.join(pairs)}")
        if summary.labels:
            lines.append(
                "Most doubtful labels"
                + (":" if summary.labels[0].probability > FLAGGED else ", though none is flagged:")
            )
        for card in summary.labels[:_PRINTED]:
            lines.append(f"  {_named(card.sample)}: {card.sample.label}, or {card.suggested}? ({card.probability:.0%})")
        lines += _pair_lines("Duplicates:", summary.duplicates) + _pair_lines("Leaks:", summary.leaks) + summary.notes
        return "\n".join(lines + _file_lines(self))


def _file_lines(audit: Audit) -> list[str]:
    return [f"Files: {shown(audit.dirpath)}"] if audit.dirpath else []


def counts_text(audit: Audit) -> str:
    """Return what `print` shows of an audit, without any sample or class."""
    return "\n".join(_count_lines(audit.summary) + _file_lines(audit))


def write_files(audit: Audit, folder: Location) -> None:
    replace_file(folder / SAMPLES, csv_text([audit.samples, *zip(*audit.samples.values(), strict=True)]))
    write_audit(folder, audit.summary)


def as_plain(audit: Audit) -> dict[str, Any]:
    """Return an audit as builtins, for another process. An index of a class of the user's becomes text."""
    plain = int | float | str | None
    return {
        "samples": {
            name: [v if isinstance(v, plain) else str(v) for v in column] for name, column in audit.samples.items()
        },
        "confused_classes": list(map(list, audit.confused_classes)),
        "summary": asdict(audit.summary),
        "dirpath": str(audit.dirpath or ""),
    }


def from_plain(plain: dict[str, Any]) -> Audit:
    confused = [Confusion(*row) for row in plain["confused_classes"]]
    folder = plain["dirpath"] if "://" in plain["dirpath"] else Path(plain["dirpath"])
    return Audit(plain["samples"], confused, decode_audit(plain["summary"]), folder if plain["dirpath"] else None)
