"""What an audit will take in memory and in time, and what it leaves out to stay within bounds."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from tqdm.auto import tqdm

from lightning_geom.auditing.splits import SplitReader
from lightning_geom.functional._class_evidence import CANDIDATES
from lightning_geom.functional._closeness import NEIGHBOURS
from lightning_geom.functional._components import WHITENED_COMPONENTS
from lightning_geom.probing.options import ReadingOptions

_WIDTHS = (1023, 511, 255, 127, 63, 31)
# A pair costs a search about as much as this many further features would.
_PAIR_OVERHEAD = 100
# In products of features: about five minutes of two cores, or of a GPU. No timing decides, so that results repeat.
MOST_SEARCH_WORK = {"cpu": 2e13, "cuda": 2e15}
_TABLE_BYTES = 700  # For each sample.
_WORK_ROWS = 65_536
_PROGRESS_AFTER_SECONDS = 2


@dataclass(frozen=True)
class Effort:
    """The parts of an audit that fit.

    Attributes:
        most_features: Wider layers are sketched to this.
        searches: Whether to search for neighbours.
        scans: By split, whether to find its boundary points.
        work: Of all those searches, in products of features.
    """

    most_features: int
    searches: bool
    scans: dict[str, bool]
    work: float


def _scan_width(split: SplitReader, options: ReadingOptions) -> int:
    return split.scanned_layer.stored_width(options.sketch())


def _needed_bytes(splits: Sequence[SplitReader], options: ReadingOptions, width: int, scans: dict[str, bool]) -> int:
    """Return the most memory that one rank holds at once."""
    first = splits[0].reader
    count = sum(len(split.source.indices) for split in splits)
    own = count / first.runtime.ranks.world_size
    widths = [min(width, layer.width) for layer in first.plan.layers]
    whitened = sum(min(WHITENED_COMPONENTS, each) for each in widths)
    scanned = [len(split.source.indices) * _scan_width(split, options) for split in splits if scans[split.name]]
    # A scan takes one split's rows, and a centred copy that may be float64.
    scanning = 4 * sum(scanned) + 8 * max(scanned, default=0)
    passing = max(sum(split.reader.memory_needs()) for split in splits)
    searching = 4 * own * whitened + min(count, _WORK_ROWS) * (8 * whitened + 2048)
    judging = count * CANDIDATES * (3 * 4 * (len(widths) + 1) + 64) + min(count, 4096) * 32 * max(widths)
    held = (
        4 * own * (sum(widths) + max(widths))
        + count * (_TABLE_BYTES + 24 * NEIGHBOURS)
        + 8 * sum(w * w for w in widths)
    )
    return int(held + max(scanning + passing, searching, judging))


def plan_effort(splits: Sequence[SplitReader], options: ReadingOptions, must_scan_first: bool, remedy: str) -> Effort:
    """Return the fullest audit that fits `max_memory_gib` on every rank, or raise."""
    runtime = splits[0].reader.runtime
    most_work = MOST_SEARCH_WORK.get(runtime.device.type, MOST_SEARCH_WORK["cpu"])
    counts = {split.name: len(split.source.indices) for split in splits}
    scan_work = {
        split.name: counts[split.name] ** 2 * (_scan_width(split, options) + 3 * _PAIR_OVERHEAD) for split in splits
    }
    required = {name: must_scan_first and name == splits[0].name for name in counts}
    wanted = {name: required[name] or work <= most_work for name, work in scan_work.items()}
    widths = [min(width, options.max_features or width) for width in _WIDTHS]
    # Boundary points go before the rows get narrow, since the audit itself does not read them.
    choices = [(widths[0], wanted), *((width, required) for width in widths)]
    needs = [max(runtime.ranks.gather(_needed_bytes(splits, options, *choice))) for choice in choices]
    options.check_memory(needs[-1], remedy)
    width, scans = next(choice for choice, needed in zip(choices, needs, strict=True) if needed <= options.max_bytes)
    whitened = sum(min(WHITENED_COMPONENTS, width, layer.width) for layer in splits[0].reader.plan.layers)
    search_work = sum(counts.values()) ** 2 * (whitened + _PAIR_OVERHEAD)
    searches = search_work <= most_work
    return Effort(
        width, searches, scans, search_work * searches + sum(scan_work[name] for name in counts if scans[name])
    )


def _seconds_for(work: float, device: torch.device) -> float:
    """Return how long that many products of features take, from the time of a small matrix product."""
    rows = torch.ones(1024, 512, dtype=torch.float32 if device.type != "cuda" else torch.float64, device=device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        float((rows @ rows.T)[0, 0])
        times.append(time.perf_counter() - start)
    return work * min(times) / (len(rows) * rows.numel())


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return "a few seconds" if seconds < 10 else f"about {10 * round(seconds / 10)} seconds"
    return f"about {round(seconds / 60)} minutes" if seconds < 7200 else f"about {round(seconds / 3600)} hours"


class Progress:
    """Says how long the audit will take once two batches have shown the model's speed, and then draws bars.

    Args:
        say: None for silence.
    """

    def __init__(self, splits: Sequence[SplitReader], effort: Effort, say: Callable[[str], object] | None) -> None:
        runtime = splits[0].reader.runtime
        self._say = say if runtime.ranks.rank == 0 else None
        self._ranks = runtime.ranks.world_size
        self._device = torch.device("cpu") if runtime.device.type == "mps" else runtime.device
        self._effort = effort
        self._count = sum(len(split.source.indices) for split in splits)
        self._layers = ", ".join(layer.name for layer in splits[0].reader.plan.layers)
        self._times = [time.perf_counter()]
        self._has_estimated = False
        self._bar = self.bar("running the model", self._count / self._ranks, "samples")

    def bar(self, title: str, total: float, unit: str) -> "tqdm[None]":
        shown = {"delay": _PROGRESS_AFTER_SECONDS, "leave": False, "unit_scale": True, "disable": self._say is None}
        # A bar in a log file writes a line at each update.
        interval = 0.1 if sys.stderr.isatty() else 5
        return tqdm(desc=f"lightning_geom: {title}", mininterval=interval, total=total, unit=f" {unit}", **shown)

    def _estimate(self, seconds_per_sample: float) -> None:
        self._has_estimated = True
        if self._say is not None:
            seconds = seconds_per_sample * self._count + _seconds_for(self._effort.work, self._device)
            self._say(
                f"Auditing {self._count:,} samples at {self._layers} will take {_in_words(seconds / self._ranks)}."
            )

    def after_batch(self, samples: int) -> None:
        if not self._has_estimated:
            self._times.append(time.perf_counter())
            if len(self._times) > 2:  # The first batch is watched more closely, and so is slower.
                self._estimate((self._times[-1] - self._times[-2]) / samples)
        self._bar.update(samples)

    def finish_pass(self) -> None:
        self._bar.close()
        if not self._has_estimated:
            self._estimate(0)
