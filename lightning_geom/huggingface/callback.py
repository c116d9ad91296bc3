"""The monitor as a callback of the Hugging Face Trainer."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from typing_extensions import override

from lightning_geom._errors import Note
from lightning_geom.callbacks.budget import Budget, check_budget
from lightning_geom.callbacks.feed import check_probe
from lightning_geom.callbacks.monitor import GeometryMonitor
from lightning_geom.callbacks.schedule import Progress, Schedule
from lightning_geom.findings.finding import Finding
from lightning_geom.huggingface import runtime as trainers
from lightning_geom.huggingface.checkpoints import read_state, weights_checksum, write_state
from lightning_geom.huggingface.loggers import open_sinks
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.options import Options, check_name, checked_probes, checked_stop_on, reject_unknown
from lightning_geom.measurement.record import FINISHED, RUNNING, Heading, RunRecord
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.tracker import ProbeTracker
from lightning_geom.metrics._resolve import resolve_metrics
from lightning_geom.probe_set import Destinations, ProbeSet
from lightning_geom.probing.runtime import Runtime
from lightning_geom.reporting.console import closing_summary
from lightning_geom.reporting.locations import as_argument, locate
from lightning_geom.reporting.stored import UNSHARED_FOLDER, Run

# A model that has failed so often, and was never measured, is tried again only at the end.
_MOST_FIRST_ATTEMPTS = 2


def _check_probe(given: Any, name: str) -> None:
    if not (given is None or trainers.is_list_of_samples(given) or hasattr(given, "features")):
        check_probe(given, name)


class GeometryCallback(TrainerCallback):
    """Does under the Hugging Face Trainer what `GeometryMonitor` does under Lightning's, and has its options.

    Add it with `trainer.add_callback(GeometryCallback(trainer))`. It changes neither the weights nor the Trainer's
    own logs, and each checkpoint gets a `geometry.pt` from which the curves go on.

    Args:
        trainer: The Trainer that it is added to.
        probe: `"validation"`, `"train"`, a data set such as the Trainer's, a DataLoader or a batch. By default the
            evaluation data, else the training data.
        name: By default `run_name`, or else the name of `output_dir`.
        dirpath: By default `_geometry/` in `output_dir`, which `push_to_hub` leaves out. Each trial of a search gets a
            folder inside it.
        **options: The monitor's options on what to measure, such as `layers` and `probe_size`.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        probe: Any = None,
        extra_probes: Mapping[str, Any] | None = None,
        log: str | Iterable[str] = "default",
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        budget: float | None = None,
        random_baseline: bool = False,
        name: str | None = None,
        dirpath: str | PathLike[str] | None = None,
        report: bool = True,
        stop_on: Iterable[str] | None = None,
        verbose: bool = True,
        strict: bool = False,
        **options: Any,
    ) -> None:
        known = set(inspect.signature(GeometryMonitor).parameters) - {"unknown"}
        reject_unknown(GeometryMonitor, {key: value for key, value in options.items() if key not in known})
        trainers.check_trainer(trainer)
        metrics = resolve_metrics(options.pop("metrics", None))
        self._options = Options.from_arguments(metrics=metrics, **options)
        self._log = log if isinstance(log, str) else list(log)
        Keys(self._log, self._options.metrics)  # It checks the names.
        _check_probe(probe, "`probe`")
        check_budget(budget)
        check_name(name)
        self._trainer = trainer
        self._probe = probe
        self._extra_probes = checked_probes(extra_probes, _check_probe)
        has_schedule = any(option is not None for option in (every_n_epochs, every_n_steps, budget))
        self._schedule = Schedule(every_n_epochs if has_schedule else 1, every_n_steps)
        self._fraction = budget
        self._wants_baseline = random_baseline
        self._name = name
        self._dirpath = dirpath
        self._writes_report = report
        self._stop_on = checked_stop_on(stop_on, self._options.ignore)
        self._is_verbose = verbose
        advice = "Training goes on; `strict=True` raises instead."
        self._faults = Faults(type(self).__name__, "all" if strict else "nothing", advice)
        self._tracker = ProbeTracker(self._faults)
        self._probes: ProbeSet | None = None  # None until training begins, and if the data could not be found.
        self._budget: Budget | None = None
        self._tried_step = -1
        self._attempts = 0
        self._resumed_folder: Path | None = None
        self._has_updated = False
        # Callbacks are told neither which checkpoint is loaded or saved, nor of an exception.
        trainers.surround(trainer, "train", self._around_train)
        trainers.surround(trainer, "save_model", self._around_save_model)

    @property
    def history(self) -> list[Snapshot]:
        """The snapshots of the current or last run, in step order."""
        return self._tracker.history

    @property
    def findings(self) -> list[Finding]:
        """What has looked wrong with the run so far."""
        return self._tracker.findings

    @property
    def baseline(self) -> Snapshot | None:
        """The snapshot of the random network, with `random_baseline=True`."""
        return self._tracker.baseline

    @property
    def probes(self) -> dict[str, Run]:
        """The runs of `extra_probes` by name, each with its `history`."""
        return Run.of(self._record()).probes

    @property
    def dirpath(self) -> Any:
        """Where the outputs go: a `Path`, or a string for a URL. Without the argument, None until training begins."""
        return self._dirpath if self._probes is None else self._probes.dirpath

    def _record(self) -> RunRecord:
        return self._tracker.record() if self._probes is None else self._probes.record()

    def _say(self, text: str) -> None:
        if self._is_verbose and self._faults.is_rank_zero:
            print(text, file=sys.stderr)

    @property
    def _suffix(self) -> str:
        """What tells this callback's files and keys from those of the Trainer's first."""
        peers = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, GeometryCallback)]
        return f"-{peers.index(self) + 1}" if self in peers[1:] else ""

    @property
    def _is_running(self) -> bool:
        return self._probes is not None and self._tracker.heading.status == RUNNING

    @property
    def _checkpoint_name(self) -> str:
        return f"checkpoint-{self._trainer.state.global_step}"

    def _around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        resumed = kwargs.get("resume_from_checkpoint", next(iter(args), None))
        self._resumed_folder = Path(resumed) if isinstance(resumed, str | PathLike) else None
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            with suppress(Exception):  # The exception that ended the run is the one to see.
                self._abandon(f"ended with {type(error).__name__}")
            raise

    def _around_save_model(self, save_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Add our state to a checkpoint. Every kind begins here, also one on preemption, which skips `on_save`."""
        result = save_model(*args, **kwargs)
        folder = Path(kwargs.get("output_dir", next(iter(args), None)) or "")
        if (probes := self._probes) is not None and self._is_running and folder.name == self._checkpoint_name:
            with self._faults.tolerating(f"Writing to {folder}"):
                weights = weights_checksum(probes.runtime)
                if self._faults.is_rank_zero:
                    state = probes.state_dict() | {"last_scheduled": self._schedule.last_step}
                    write_state(folder / f"geometry{self._suffix}.pt", state, weights)
        return result

    def _abandon(self, status: str) -> None:
        """Store and draw what there is of a run that will not reach its end."""
        if (probes := self._probes) is not None and self._is_running:
            self._tracker.set_status(status)
            try:
                probes.draw(self._trainer.state.global_step)
            finally:
                probes.close()

    def _build_probes(self, runtime: Runtime) -> ProbeSet:
        trainer, options, suffix = self._trainer, self._options, self._suffix
        output_dir, trial = Path(trainer.args.output_dir or "").absolute(), trainers.trial_name(trainer)
        name = "/".join(filter(None, (self._name or trainer.args.run_name or output_dir.name, trial)))
        folder = locate(self._dirpath or output_dir / f"{UNSHARED_FOLDER}{suffix}")
        self._tracker.heading = Heading(name, trainers.trainer_settings(trainer, runtime), RUNNING)
        self._tracker.attach(runtime, trainers.probe_data(trainer, runtime, self._probe, "`probe`", options), options)
        destinations = Destinations(
            dirpath=as_argument(folder / trial if trial else folder),
            report=self._writes_report,
            faults=self._faults,
            sinks=open_sinks(trainer, f"geometry{suffix}") if self._faults.is_rank_zero else (),
            log=self._log,
            suffix=suffix,
        )
        return ProbeSet(
            runtime=runtime,
            options=options,
            main=self._tracker,
            further_data={
                probe: trainers.probe_data(trainer, runtime, given, f"`extra_probes[{probe!r}]`", options)
                for probe, given in self._extra_probes.items()
            },
            destinations=destinations,
            wants_baseline=self._wants_baseline,
        )

    def _resume(self, probes: ProbeSet) -> None:
        ranks = probes.runtime.ranks
        folder = self._resumed_folder or Path(self._trainer.args.output_dir or "") / self._checkpoint_name
        with self._faults.on_all_ranks(ranks, "Reading the state in the checkpoint"):
            weights = weights_checksum(probes.runtime)
            saved = ranks.broadcast(
                read_state(folder / f"geometry{self._suffix}.pt", weights) if ranks.rank == 0 else ""
            )
            if isinstance(saved, str):
                self._faults.note([Note(f"The curves start anew, since {saved}")])
            else:
                probes.load_state_dict(saved)
                self._schedule.last_step = saved["last_scheduled"]

    def _progress(self) -> Progress:
        state = self._trainer.state
        return Progress(state.global_step, max(0, math.ceil(state.epoch or 0) - 1), state.global_step)

    def _measure(self, is_last: bool = False) -> None:
        """Measure the present weights, unless this step is done."""
        progress, probes = self._progress(), self._probes
        is_hopeless = not self.history and self._attempts >= _MOST_FIRST_ATTEMPTS and not is_last
        if probes is None or progress.step <= self._tried_step or is_hopeless:
            return
        self._tried_step = progress.step
        self._attempts += 1
        was_described = bool(self._tracker.describe())
        new = probes.measure(progress.step, progress.epoch)
        if not was_described and self._tracker.describe():
            self._say(f"GeometryCallback measures\n{self._tracker.describe()}")
        if self._budget is not None:
            self._budget.has_measured(progress.step)
        if fatal := [finding.kind for finding in new if finding.kind in self._stop_on]:
            self._trainer.control.should_training_stop = True  # Every rank has the same findings.
            self._say(f"GeometryCallback stops training, since {fatal[0]} is in `stop_on`.")

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        runtime = trainers.trainer_runtime(self._trainer)
        self._options.check_model(runtime.model)
        self._faults.is_rank_zero = state.is_world_process_zero
        # `auto_find_batch_size` begins again after each attempt. Until one makes an update, it is all the same run.
        attempt = None
        if self._probes is not None and self._is_running and not self._has_updated:
            attempt = self._probes.state_dict()
        else:
            self._abandon("ended for lack of memory")
            self._faults.forget()
        self._has_updated = False
        self._tracker = ProbeTracker(self._faults)
        self._schedule.last_step = state.global_step
        self._probes = self._budget = None
        probes = None
        with self._faults.tolerating("Finding the probe"):
            with runtime.ranks.together():
                probes = self._build_probes(runtime)
            self._probes = probes
        if self._probes is None:
            return
        if attempt is not None:
            self._probes.load_state_dict(attempt)
        elif state.global_step > 0:
            self._resume(self._probes)
        if self._fraction is not None:
            self._budget = Budget(self._fraction, state.global_step, state.max_steps, self._probes.clock, runtime.ranks)
        self._tried_step = self.history[-1].step if self.history else -1
        self._attempts = 0
        if not self.history:
            self._measure()
        elif state.global_step > 0:  # A checkpoint on preemption comes before the measurement of its step.
            self._measure_if_due(float(state.epoch).is_integer(), control)

    def _measure_if_due(self, epoch_ends: bool, control: Any) -> None:
        if self._schedule.due(self._progress(), epoch_ends) or control.should_training_stop:
            self._measure(is_last=control.should_training_stop)

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_updated = True
        # An epoch's measurement is taken here already, ahead of a checkpoint of the same step.
        self._measure_if_due(float(state.epoch).is_integer(), control)
        if self._budget is not None and self._budget.due(state.global_step):
            self._measure()

    @override
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._measure_if_due(True, control)

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # The Trainer logs its totals once it has stopped, for whatever reason, and before it loads the best weights.
        if self._is_running and "train_runtime" in (logs or ()):
            self._measure(is_last=True)

    @override
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (probes := self._probes) is None:
            return
        if not args.load_best_model_at_end:  # Else the weights are no longer those of this step.
            self._measure(is_last=True)
        self._tracker.set_status(FINISHED)
        with self._faults.on_all_ranks(probes.runtime.ranks, "Reporting"):
            probes.draw(state.global_step)
            self._say(closing_summary(probes.record(), probes.clock, probes.report_path, unchecked=""))
            if self._budget is not None and self._budget.complaint:
                self._say(self._budget.complaint)
        probes.close()
