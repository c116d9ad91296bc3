"""Running an audit from its splits to its result, for `audit` and `BoundaryScan`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_geom._errors import Note
from lightning_geom.auditing.effort import Effort, plan_effort
from lightning_geom.auditing.examining import Examined, examine_splits
from lightning_geom.auditing.result import Audit
from lightning_geom.auditing.showing import ShowFn
from lightning_geom.auditing.splits import SplitReader
from lightning_geom.auditing.summary import confusions, describe_model, summarise
from lightning_geom.auditing.table import sample_table
from lightning_geom.probing.options import ReadingOptions
from lightning_geom.probing.reading.names import OneLayer, SpreadLayers
from lightning_geom.probing.samples.class_names import ClassNames
from lightning_geom.runtime.passes import Runtime

_LAYERS = 4


@dataclass(frozen=True)
class Presentation:
    """How the user wants classes and samples shown."""

    class_names: ClassNames = None
    show_fn: ShowFn | None = None
    description: str | None = None


class Audited(NamedTuple):
    result: Audit
    examined: Examined


class Auditor:
    """Audits some splits as often as it is asked to. `audit` and `BoundaryScan` are both built on it.

    Every rank must make the same calls.

    Args:
        scanned: The layer of the boundary points. By default, the features.
        must_scan: Whether the first split gets its boundary points whatever they cost.
    """

    def __init__(
        self,
        runtime: Runtime,
        options: ReadingOptions,
        warn: Callable[[Iterable[Note]], None],
        scanned: str | None = None,
        must_scan: bool = False,
    ) -> None:
        self._runtime = runtime
        self._options = replace(options.at(options.selectors or [SpreadLayers(_LAYERS)]), looks_for_mistakes=False)
        self._warn = warn
        self._scanned = scanned
        self._must_scan = must_scan
        self.splits: list[SplitReader] = []

    def add_split(self, name: str, data: Any, role: str | None = None, batch_size: int | None = None) -> None:
        """Add data, and plan for them. Later splits are read at the layers of the first."""
        options, scanned = self._options, self._scanned
        if self.splits:
            first = self.splits[0]
            options = options.at(OneLayer(x.name) for x in first.reader.plan.layers if not x.is_input)
            scanned = first.scanned_layer.name
        split = SplitReader(self._runtime, name, data, role, batch_size, options, scanned, self._warn)
        if self.splits:
            split.reader.prepare()
        self.splits.append(split)

    def effort(self) -> Effort:
        """Return what an audit would do, or raise for want of memory."""
        narrower = "a narrower `layer`" if self._must_scan else "fewer `layers`"
        remedy = f"{narrower}, a smaller `max_features`, `pooling`, or less `data`"
        with self._runtime.ranks.together():
            return plan_effort(self.splits, self._options, self._must_scan, remedy)

    def run(self, presentation: Presentation, say: Callable[[str], object] | None) -> Audited:
        """Audit the data with the model's present weights. `say` gets the estimate of the time, unless it is None."""
        ranks = self._runtime.ranks
        with ranks.together():
            for split in self.splits:
                split.refresh()
            examined = examine_splits(self.splits, presentation.class_names, self.effort(), say)
            self._warn(examined.warnings)
            samples = sample_table(examined)
            subject = [*filter(None, [presentation.description]), describe_model(self._runtime.model)]
            summary = summarise(examined, samples, subject, presentation.show_fn) if ranks.rank == 0 else None
            summary = ranks.broadcast(summary)
            assert summary is not None
            return Audited(Audit(samples, confusions(examined), summary), examined)
