"""What `GeometryMonitor`, `GeometryCallback` and `Tracker` have in common."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.options import reject_unknown
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.monitoring.options import MonitorOptions, argument_of
from lightning_geom.monitoring.results import Results
from lightning_geom.monitoring.watch import Watch
from lightning_geom.runtime.faults import Faults
from lightning_geom.storage.run import Run


def callback_results(owner: Any, arguments: Mapping[str, Any], check_probe: Callable[[Any, str], None]) -> Results:
    """Return the empty results of a callback. `check_probe` gets the data of each probe, and what to call them."""
    reject_unknown(MonitorOptions, arguments)
    options = MonitorOptions(**arguments)
    for name, given in options.probes.items():
        if name or given is not None:
            check_probe(given, argument_of(name))
    return Results(options, Faults.of_callback(type(owner).__name__, options.strict))


class Adapter:
    """Shows users the `_results` that a subclass sets. It has a `_watch` while its loop runs."""

    _results: Results
    _watch: Watch | None = None

    @property
    def history(self) -> list[Snapshot]:
        """The snapshots of the current or last run, in step order."""
        return self._latest_results().main.history

    @property
    def findings(self) -> list[Finding]:
        """What has looked wrong with the run so far."""
        return self._latest_results().state.review.findings

    @property
    def baseline(self) -> Snapshot | None:
        """The snapshot of the random network, with `random_baseline=True`."""
        return self._latest_results().main.state.baseline

    @property
    def probes(self) -> dict[str, Run]:
        """The runs of `extra_probes` by name, each with its `history`."""
        return self._record().probes

    @property
    def dirpath(self) -> Any:
        """Where the files go: a `Path`, or a string for a URL. Without the argument, None until a Trainer starts."""
        return self._latest_results().dirpath

    def _latest_results(self) -> Results:
        return self._results

    def _record(self) -> Run:
        return self._latest_results().run()

    def _end_watch(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None
