"""`Tracker`."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_geom._errors import Note
from lightning_geom.measurement import options as defaults
from lightning_geom.measurement.data import Data, drawn_from
from lightning_geom.measurement.evaluation import Shared, evaluate
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.memory import check_memory
from lightning_geom.measurement.options import Layers, Options, check_count, reject_unknown
from lightning_geom.measurement.planning import plan_measurement
from lightning_geom.measurement.resuming import changed_curves, settings_of
from lightning_geom.measurement.sealing import probe_key
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.state import State
from lightning_geom.measurement.wrappers import is_first_process, loop_runtime
from lightning_geom.metrics._resolve import Metrics
from lightning_geom.probing.layers.batch_norm import estimate_statistics, fresh_layers
from lightning_geom.probing.layers.calling import ForwardFn
from lightning_geom.probing.layers.capture import Captured, Pass, capture, draw_points, own_batches
from lightning_geom.probing.layers.masks import MaskFn
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.points import Points, TokenPoints
from lightning_geom.probing.layers.pooling import Pooling
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.labels import Columns, LabelChoice, LabelFn, choose_labels, token_labels
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.probing.samples.sources import check_data
from lightning_geom.probing.state.randomness import kept_randomness
from lightning_geom.probing.state.weights import Weights, init_gaussian, load_weights

if TYPE_CHECKING:
    from lightning_geom.reporting.outputs import Claim, Outputs


@dataclass
class _Prepared:
    """A probe with the plan for it. The labels and the shared geometry come with the first pass."""

    probe: Probe
    plan: Plan
    points: Points | None = None
    labels: LabelChoice | None = None
    shared: Shared | None = None

    def choose_labels(self, columns: list[Columns]) -> LabelChoice:
        tokens, points = self.plan.tokens, self.points
        if tokens is None or not isinstance(points, TokenPoints):
            return choose_labels(columns, self.plan.label_use, self.probe.size)
        if tokens.labels is not None and points.labels is not None:
            return token_labels(tokens.labels.origin, points.labels)
        return choose_labels(columns or [{}], self.plan.label_use, self.probe.size).of_tokens(points.owners)


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a `torch.nn.Module`, got {type(model).__name__}.")


class Tracker:
    """Follows one fixed set of samples, the probe, through a model over time. It needs no Trainer.

    Each `measure` reads the model's current weights, and leaves the model as it was. If the model is wrapped by
    DDP, FSDP or a distributed Fabric, all ranks must call it, and they share the work.
    `print(tracker)` says what it chose.

    Args:
        model: Any module.
        data: A batch such as `(x, y)`, a Dataset or a DataLoader.
        dirpath: Where the files go. By default none are written.
        report: Whether to draw `report.html` there: at the first measurement, every 15 minutes, and on `write_report`.

    The other arguments are those of `GeometryMonitor`.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> tracker = Tracker(model, (torch.randn(100, 8), torch.randint(2, (100,))))
    >>> tracker.measure(step=0)
    Snapshot(step=0, epoch=0, samples=100, layers=['input', '1'])
    >>> tracker.capture()["1"].shape
    torch.Size([100, 32])
    """

    _dirpath: str | PathLike[str] | None

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        layers: Layers = None,
        metrics: Metrics = None,
        probe_size: int = defaults.PROBE_SIZE,
        reference: str = "input",
        forward_fn: ForwardFn | None = None,
        label_fn: LabelFn | None = None,
        mask_fn: MaskFn | None = None,
        pooling: Pooling = None,
        points: str = "samples",
        pairs: Sequence[str] | None = None,
        max_features: int | None = defaults.MAX_FEATURES,
        max_memory_gib: float = defaults.MAX_MEMORY_GIB,
        random_baseline: bool = False,
        dirpath: str | PathLike[str] | None = None,
        report: bool = True,
        seed: int = 0,
        **unknown: Any,
    ) -> None:
        reject_unknown(Tracker, unknown)
        options = Options.among(locals())
        check_module(model)
        check_data(data, "`data`")
        runtime, faults = loop_runtime(model), Faults()
        options.check_model(runtime.model)
        faults.is_rank_zero = runtime.ranks.rank == 0
        self._attach(runtime, drawn_from(data, options, runtime.ranks, "`data`"), options, State(), faults)
        self._wants_baseline, self._wants_report = random_baseline, report
        self._dirpath = dirpath if dirpath is None or "://" in str(dirpath) else Path(dirpath).expanduser().absolute()

    def _attach(self, runtime: Runtime, data: Data, options: Options, state: State, faults: Faults) -> None:
        self._runtime, self._data, self._options, self._state, self._faults = runtime, data, options, state, faults
        self._prepared: _Prepared | None = None
        self._wants_baseline = self._wants_report = False
        self._dirpath = None
        self._outputs: Outputs | None = None
        self._claim: Claim | None = None
        self._is_unlocked = False
        self._sketch = options.pass_sketch()

    @classmethod
    def _of(cls, runtime: Runtime, data: Data, options: Options, state: State, faults: Faults) -> "Tracker":
        """For `measure` and the callbacks, which bring their own runtime and outputs."""
        tracker = cls.__new__(cls)
        tracker._attach(runtime, data, options, state, faults)
        return tracker

    @property
    def history(self) -> list[Snapshot]:
        """The snapshots, in step order."""
        return self._state.history

    @property
    def baseline(self) -> Snapshot | None:
        """The snapshot of the random network, with `random_baseline=True`."""
        return self._state.baseline

    @property
    def dirpath(self) -> Any:
        """Where the files go: a `Path`, or a string for a URL."""
        folder = self._dirpath if self._outputs is None else self._outputs.folder
        return folder if folder is None or isinstance(folder, Path) else str(folder)

    def measure(self, step: int | None = None, epoch: int = 0) -> Snapshot:
        """Measure the current weights, add the snapshot to `history`, and write the files.

        `step` must grow from call to call. By default it is one more than the last.
        """
        last = self.history[-1].step if self.history else -1
        step = last + 1 if step is None else int(step)
        check_count("step", step, 0)
        if step <= last:
            raise ValueError(f"`step` must grow, but got {step} after {last}. For another run, make a new Tracker.")
        outputs = self._open_outputs()
        snapshot = self._record(step, int(epoch))
        if self._wants_baseline and self.baseline is None:
            self._record_baseline()
        if outputs is not None:
            outputs.measurement(self._state)
        return snapshot

    def capture(self) -> dict[str, Tensor]:
        """Each layer's N x D rows for the current weights: pooled, and sketched if wider than `max_features`."""
        return self._capture(self._options.sketch())[0].rows

    def scalars(self, log: str | Iterable[str] = "default") -> dict[str, float]:
        """The latest snapshot under the callback's keys, for a logger. `log` is that of `GeometryMonitor`."""
        keys = Keys(log, self._options.metrics)
        return keys.scalars(self.history[-1], logged_only=True) if self.history else {}

    def write_report(self) -> None:
        """Bring `report.html` up to date, as at the end of training."""
        if self._dirpath is None:
            raise ValueError("This Tracker has no `dirpath`. Use `reporting.write_report(tracker, path=...)`.")
        if (outputs := self._open_outputs()) is not None:
            outputs.overview(self._state, force=True)

    def state_dict(self) -> dict[str, Any]:
        """The history and the start, as builtins and tensors."""
        return self._state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from that state. The stored run in `dirpath` continues too."""
        self._state = replace(State.from_state_dict(state_dict), probe=self._state.probe)
        self._outputs, self._is_unlocked = None, False

    def __str__(self) -> str:
        prepared = self._prepared
        if prepared is None or prepared.labels is None or prepared.points is None:
            return "A Tracker that has not run its model yet"
        summary = prepared.plan.summary
        tokens = "" if prepared.plan.tokens is None else f"{prepared.points.count} tokens of "
        lines = {
            "data": f"{tokens}{prepared.probe.size} samples from {self._data.origin}",
            "model": summary["call"],
            "layers": summary["layers"],
            "pooling": summary["pooling"],
            "reference": f"{self._options.reference} ({summary['inputs']})",
            "labels": prepared.labels.description,
            "pairs": " with ".join(prepared.plan.pairs or ()),
            "hint": summary["hint"],
        }
        return "\n".join(f"  {name + ':':<11}{text}" for name, text in lines.items() if text)

    def _open_outputs(self) -> "Outputs | None":
        if self._outputs is None and self._dirpath is not None and is_first_process():
            from lightning_geom.reporting.outputs import Outputs, claim_folder  # It loads matplotlib.

            faults = Faults("Tracker", "nothing")  # A full disk must not end the user's loop.
            self._claim = claim_folder(self._dirpath, faults)
            folder = self._claim.folder
            name = folder.parent.name if folder.name == "geometry" else folder.name
            self._outputs = Outputs(name, folder, self._state, self._wants_report, faults, draws_first=True)
        return self._outputs

    def _prepare(self) -> _Prepared:
        if self._prepared is None:
            self._state.probe = self._state.probe or self._data.draw("even", None)
            prepared = _Prepared(*plan_measurement(self._runtime, self._state.probe, self._data, self._options))
            self._state.probe = prepared.probe
            self._faults.note(prepared.plan.notes)
            prepared.probe.scatter(self._runtime.ranks, own_batches(self._runtime, prepared.plan, prepared.probe))
            self._prepared = prepared
        return self._prepared

    def _capture(
        self, sketch: Sketch | None, reads_units: bool = False, is_baseline: bool = False
    ) -> tuple[Captured, _Prepared, LabelChoice]:
        prepared, options, runtime = self._prepare(), self._options, self._runtime
        plan, probe, label_fn, seed = prepared.plan, prepared.probe, options.label_fn, options.seed
        # After a failure the model may have changed shape, so the next measurement plans anew.
        self._prepared = None
        prepared.points = prepared.points or draw_points(runtime, plan, probe, options.probe_size, label_fn, seed)
        fresh = [] if options.first_only else fresh_layers(runtime.model, not self.history, is_baseline)
        statistics = estimate_statistics(runtime, plan, probe, fresh, seed)
        reads_labels = prepared.labels is None and (plan.tokens is None or plan.tokens.uses_sample_labels)
        wanted = Pass(prepared.points, sketch, label_fn, reads_labels, reads_units, statistics, seed)
        captured = capture(runtime, plan, probe, wanted)
        self._prepared = prepared
        if prepared.labels is None:
            prepared.labels = prepared.choose_labels(captured.columns)
            self._faults.note(prepared.labels.notes)
        return captured, prepared, prepared.labels

    def _check_memory(self, copies_of_weights: int = 0) -> None:
        prepared = self._prepare()
        with self._runtime.ranks.together():
            check_memory(self._runtime.model, prepared.probe, prepared.plan, self._options, copies_of_weights)

    def _unlock_start(self) -> None:
        """The first rank holds the start, and the samples that open it."""
        probe, ranks = self._prepare().probe, self._runtime.ranks
        with ranks.together():
            key = probe_key(probe) if ranks.rank == 0 and self._options.needs("start") else b""
            tokens = f" {self._options.probe_size} tokens" if self._options.points == "tokens" else ""
            is_same = ranks.broadcast(self._state.unlock(probe.identity + tokens, key))
        self._is_unlocked = True
        if not is_same:
            self._faults.report(
                "The probe differs from the checkpoint's, so curves may jump and cka_to_start starts again. "
                "A fixed `probe` with the same `probe_size` and `seed` avoids this"
            )

    def _snapshot(self, starts: dict[str, Tensor] | None, is_baseline: bool = False) -> Snapshot:
        """All ranks run the model on their share of the probe, and the first computes the geometry for all."""
        ranks, options = self._runtime.ranks, self._options
        self._check_memory()
        captured, prepared, labels = self._capture(self._sketch, options.needs("units"), is_baseline)
        snapshot = Snapshot()
        notes: list[Note] = []
        with ranks.together():
            if ranks.rank == 0:
                prepared.shared = prepared.shared or Shared.of(next(iter(captured.rows.values())), labels, options.seed)
                with kept_randomness(self._runtime.device):  # A user's quantity may draw random numbers.
                    snapshot, notes = evaluate(captured, prepared.plan, options, prepared.shared, starts, self._faults)
            snapshot, notes = ranks.broadcast((snapshot, notes))
        # A random network may well die, which says nothing about the user's.
        self._faults.note([] if is_baseline else notes)
        return snapshot

    def _record(self, step: int, epoch: int, weights: Weights | None = None) -> Snapshot:
        """Add a snapshot to the history: of the current weights, or of a copy of earlier ones."""
        state, settings = self._state, settings_of(self._options)
        is_first_of_this_run = not self._is_unlocked
        if is_first_of_this_run:
            self._unlock_start()
        with ExitStack() as stack:
            if weights is not None:
                self._check_memory(copies_of_weights=2)
                stack.enter_context(self._runtime.scratch_weights())
                load_weights(self._runtime.model, weights)
            snapshot = self._snapshot(state.start)
        snapshot.step, snapshot.epoch = step, epoch
        if is_first_of_this_run and state.history:
            self._faults.note(changed_curves(state.history[-1], snapshot, state.settings, settings))
        state.settings = settings
        state.history.append(snapshot)
        return snapshot

    def _record_baseline(self) -> None:
        runtime = self._runtime
        self._check_memory(copies_of_weights=1)
        with runtime.scratch_weights():
            with runtime.whole_weights():
                init_gaussian(runtime.model, seed=self._options.seed)
            self._state.baseline = self._snapshot(self._state.start, is_baseline=True)
