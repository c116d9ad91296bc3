"""`Tracker` and `measure`, which need no Trainer."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_geom._errors import Note
from lightning_geom.measurement.layers.evaluator import Evaluator, SnapshotRequest, absent_quantities
from lightning_geom.measurement.layers.memory import snapshot_needs
from lightning_geom.measurement.options import (
    Options,
    check_count,
    check_module,
    reject_unknown,
    with_options,
)
from lightning_geom.measurement.readings import is_training_probe
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.weights import norms_and_changes, sample_weights
from lightning_geom.monitoring.adapter import Adapter
from lightning_geom.monitoring.loop import Loop, Place, Progress
from lightning_geom.monitoring.options import MonitorOptions, TrackerOptions, argument_of
from lightning_geom.monitoring.results import Results
from lightning_geom.monitoring.watch import Watch
from lightning_geom.probing.data import ProbeData, given_data
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.reading.batch_norm import new_batch_norms
from lightning_geom.probing.samples.sources import check_data
from lightning_geom.reporting.loggers.keys import Keys
from lightning_geom.reporting.page.html import write_report
from lightning_geom.runtime.faults import Faults
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.settings import training_settings
from lightning_geom.runtime.wrappers import is_writer, local_runtime, loop_runtime
from lightning_geom.storage.files import GivenPath, locate
from lightning_geom.storage.reader import REPORT


def _check_model_and_data(model: Any, data: Any) -> None:
    check_module(model)
    check_data(data, "`data`")


@with_options(Options)
def measure(model: nn.Module, data: Any, **arguments: Any) -> Snapshot:
    """Measure a model once, in this process alone, and leave it as it was.

    The model runs in evaluation mode on its own device. Errors are raised. The options are those of `GeometryMonitor`.

    Args:
        model: Any module.
        data: A batch such as `(x, y)`, a Dataset or a DataLoader.

    Returns:
        The snapshot. There is no earlier one to compare with, so `cka_to_start` and the weights' `change` are NaN.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> snapshot = measure(model, (torch.randn(100, 8), torch.randint(2, (100,))))
        >>> list(snapshot.scalars), snapshot.scalars["1"]["angle_ratio"] < 1
        (['input', '1'], True)
    """
    reject_unknown(measure, arguments)
    options = Options(**arguments)
    _check_model_and_data(model, data)
    runtime = local_runtime(model)
    options.check_model(runtime.model)
    faults = Faults()
    probe_data = given_data(data, options, runtime.ranks, "`data`")
    reader = ProbeReader(runtime, probe_data, options, partial(snapshot_needs, options), faults.note)
    new = new_batch_norms(runtime.model, also_in_eval_mode=not runtime.model.training)
    weights = norms_and_changes(sample_weights(runtime, with_vectors=False).modules, {})
    request = SnapshotRequest(new_batch_norms=new, input_statistics=True, maps=True, fields={"weights": weights})
    snapshot, notes, _ = Evaluator(reader, options, raises=True).measure(request)
    faults.note(notes + absent_quantities(options.quantities, snapshot))
    return snapshot


class _PlainLoop(Loop):
    """A loop that says itself when to measure, and shows nothing else."""

    is_trainer = False

    def __init__(self, runtime: Runtime, data: Any, options: TrackerOptions) -> None:
        super().__init__(runtime)
        training = [given for name, given in (options.extra_probes or {}).items() if is_training_probe(name)]
        self._is_same_data = any(given is data for given in training)
        self.main_data = given_data(data, options, runtime.ranks, "`data`", "validation" if training else None)

    @property
    @override
    def is_writer(self) -> bool:
        return is_writer(self.runtime.ranks)

    @override
    def place(self, dirpath: GivenPath | None, name: str | None) -> Place:
        if name or dirpath is None:
            return Place(dirpath, name or type(self.runtime.model).__name__)
        folder = locate(dirpath)
        return Place(dirpath, folder.parent.name if folder.name == "geometry" else folder.name)

    @override
    def data(self, given: Any, argument: str, options: Options) -> ProbeData:
        return self.main_data if given is None else given_data(given, options, self.runtime.ranks, argument)

    @override
    def settings(self) -> dict[str, str]:
        return training_settings(self.runtime)

    @override
    def stop(self) -> None:
        raise AssertionError("A Tracker has no `stop_on`.")

    @override
    def validates_on_training_data(self) -> bool:
        return self._is_same_data


class Tracker(Adapter):
    """Follows one fixed set of samples, the probe, through a model over time. It needs no Trainer.

    Each `measure` reads the model's current weights, and leaves the model as it was. If the model is wrapped by
    DDP, FSDP or a distributed Fabric, all ranks must call it, and they share the work.
    `print(tracker)` says what it chose.

    Args:
        model: Any module.
        data: A batch such as `(x, y)`, a Dataset or a DataLoader.
        extra_probes: More data by name. A name that begins with "train" marks training data, and `data` then
            count as validation data.
        name: The run's name in reports. By default that of `dirpath`, or else the model's class.
        dirpath: Where the files go. By default none are written.
        report: Whether to draw `report.html` there: at the first measurement, every 15 minutes, and on `write_report`.

    The other arguments are those of `GeometryMonitor`.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> tracker = Tracker(model, (torch.randn(100, 8), torch.randint(2, (100,))))
        >>> tracker.measure(step=0)
        Snapshot(step=0, epoch=0, samples=100, layers=['input', '1'])
        >>> tracker.capture()["1"].shape
        torch.Size([100, 32])
    """

    @with_options(TrackerOptions)
    def __init__(self, model: nn.Module, data: Any, **arguments: Any) -> None:
        reject_unknown(Tracker, arguments)
        if (dirpath := arguments.get("dirpath")) is not None and isinstance(folder := locate(dirpath), Path):
            arguments["dirpath"] = folder.absolute()  # The loop may change the working directory.
        options = MonitorOptions(**arguments, verbose=False)
        _check_model_and_data(model, data)
        for name, given in (options.extra_probes or {}).items():
            check_data(given, argument_of(name))
        self._loop = _PlainLoop(loop_runtime(model), data, options)
        options.check_model(self._loop.runtime.model)
        self._observed_step: int | None = None
        self._optimizers: list[Optimizer] = []
        self._results = Results(options, Faults())
        self._results.faults.is_rank_zero = self._loop.runtime.ranks.rank == 0
        self._results.heading.name = self._loop.place(options.dirpath, options.name).name
        self._results.main.attach(self._loop.runtime, self._loop.main_data, options)

    def measure(self, step: int | None = None, epoch: int = 0) -> Snapshot:
        """Measure the current weights, add the snapshot to `history`, and write the files.

        Args:
            step: It must grow from call to call. By default it is one more than the last.
            epoch: It is only stored.

        Returns:
            The new snapshot.
        """
        last = self.history[-1].step if self.history else -1
        step = last + 1 if step is None else int(step)
        check_count("step", step, 0)
        if step <= last:
            raise ValueError(f"`step` must grow, but got {step} after {last}. For another run, make a new Tracker.")
        progress = Progress(step, int(epoch), step)
        self._watch = self._watch or Watch(self._results, self._loop, progress)
        self._end_observed_step(self._watch)
        self._watch.measure(progress)
        return self.history[-1]

    def observe(self, loss: Tensor, optimizer: Optimizer) -> None:
        """Look at one training step, for the findings on its loss, targets, gradients and learning rate.

        Call it once a step, before `loss.backward()`. It changes nothing, and needs no call of `measure`.
        In a closure that is evaluated several times a step, as for LBFGS, call it only the first time.

        Args:
            loss: As it was computed, before any `GradScaler` scales it.
            optimizer: The one that will use its gradients.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"`loss` must be the tensor that `backward` is called on, got {type(loss).__name__}.")
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"`optimizer` must be a torch optimiser, got {type(optimizer).__name__}. If the loop updates the "
                "weights by hand, pass a `torch.optim.SGD(model.parameters(), rate)` that it never steps."
            )
        last = self.history[-1].step if self.history else 0
        watch = self._watch = self._watch or Watch(self._results, self._loop, Progress(last, 0, last))
        assert watch.observer is not None
        self._end_observed_step(watch)
        watch.review_news()
        self._observed_step = watch.observer.step + 1
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Fabric and accelerate wrap it.
        if not any(optimizer is known for known in self._optimizers):
            self._optimizers.append(optimizer)
        watch.observer.see_loss(loss, self._optimizers)

    def _end_observed_step(self, watch: Watch) -> None:
        """End the step that `observe` was last called in. Only a later call shows that it is over."""
        if self._observed_step is not None:
            watch.end_step(self._observed_step)
        self._observed_step = None

    def capture(self) -> dict[str, Tensor]:
        """Return each layer's N x D rows for the current weights: pooled, and sketched if wider than `max_features`."""
        main = self._results.main
        return main.reader.all_rows(main.new_batch_norms())

    def scalars(self, log: str | Iterable[str] = "default") -> dict[str, float]:
        """Return the latest snapshot under the callback's keys, for a logger. `log` is that of `GeometryMonitor`."""
        names = log if isinstance(log, str) else list(log)
        time_fraction = self._watch.clock.fraction if self._watch else 0.0
        found: dict[str, float] = {}
        for name, tracker in self._results.trackers.items():
            keys = Keys(names, self._results.options.quantities, name)
            found |= keys.for_loggers(tracker.history[-1], time_fraction) if tracker.history else {}
        return found

    def write_report(self) -> None:
        """Bring `report.html` up to date, as at the end of training."""
        if self.dirpath is None:
            raise ValueError("This Tracker has no `dirpath`. Use `reporting.write_report(tracker, path=...)`.")
        if self._watch is not None:
            self._watch.draw(force=True)
        elif self._loop.is_writer and self.history:  # Of a loaded state. One rank may ask for it alone.
            write_report(self, path=locate(self.dirpath) / REPORT)

    def state_dict(self) -> dict[str, Any]:
        """Return the history and the encrypted CKA reference, as builtins and tensors."""
        main = self._results.main
        if main.state.cka.old_key is not None and self._loop.runtime.ranks.world_size == 1:
            main.unlock()
        elif main.state.cka.old_key is not None:  # Unlocking needs all ranks, and one may call this alone.
            text = (
                "A state from an earlier version may lose the reference of cka_to_start. Call `measure` before saving"
            )
            main.faults.note([Note(text)])
        return self._results.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from what `state_dict` returned. The stored run in `dirpath` continues too."""
        self._results.load_state_dict(state_dict)
        if self._watch is not None and self._watch.observer is not None:
            self._watch.observer.close()
        self._watch = self._observed_step = None

    def __str__(self) -> str:
        return self._results.main.describe() or "A Tracker that has not run its model yet"
