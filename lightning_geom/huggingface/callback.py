"""The monitor as a callback of the Hugging Face Trainer: which of its events mean what to the core."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from typing_extensions import override

from lightning_geom._errors import Note
from lightning_geom.huggingface import runtime as trainers
from lightning_geom.huggingface.checkpoints import read_state, weights_checksum, write_state
from lightning_geom.huggingface.loop import TrainerLoop, progress_of
from lightning_geom.measurement.options import with_options
from lightning_geom.monitoring.adapter import Adapter, callback_results
from lightning_geom.monitoring.loop import check_probe
from lightning_geom.monitoring.options import MonitorOptions
from lightning_geom.monitoring.watch import Watch
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.state.guard import overridden


def _check_probe(given: Any, name: str) -> None:
    if not (given is None or trainers.is_list_of_samples(given) or hasattr(given, "features")):
        check_probe(given, name)


class GeometryCallback(Adapter, TrainerCallback):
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
    """

    @with_options(MonitorOptions)
    def __init__(self, trainer: Trainer, **arguments: Any) -> None:
        self._results = callback_results(self, arguments, _check_probe)
        trainers.check_trainer(trainer)
        self._trainer = trainer
        self._resumed_folder: Path | None = None
        self._has_updated = False
        # Callbacks are shown no batch, and are told neither which checkpoint is loaded or saved, nor of an exception.
        trainers.surround(trainer, "train", self._around_train)
        trainers.surround(trainer, "training_step", self._around_training_step)
        trainers.surround(trainer, "save_model", self._around_save_model)

    @property
    def _suffix(self) -> str:
        """What tells this callback's files and keys from those of the Trainer's first."""
        peers = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, GeometryCallback)]
        return f"-{peers.index(self) + 1}" if self in peers[1:] else ""

    @property
    def _checkpoint_name(self) -> str:
        return f"checkpoint-{self._trainer.state.global_step}"

    def _around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        resumed = kwargs.get("resume_from_checkpoint", next(iter(args), None))
        self._resumed_folder = Path(resumed) if isinstance(resumed, str | PathLike) else None
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._abandon(f"ended with {type(error).__name__}")
            raise

    def _around_training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._watch is None:
            return step(model, inputs, *args, **kwargs)
        self._watch.offer(inputs, "train")
        accelerator = self._trainer.accelerator
        with overridden(accelerator, backward=partial(self._around_backward, accelerator.backward)):
            return step(model, inputs, *args, **kwargs)

    def _around_backward(self, backward: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        if self._watch is not None and self._watch.observer is not None:
            optimizer: Any = self._trainer.optimizer
            self._watch.observer.see_loss(loss, [getattr(optimizer, "optimizer", optimizer)])
        return backward(loss, **kwargs)

    def _around_save_model(self, save_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Add our state to a checkpoint. Every kind begins here, also one on preemption, which skips `on_save`."""
        result = save_model(*args, **kwargs)
        folder = Path(kwargs.get("output_dir", next(iter(args), None)) or "")
        results = self._results
        if self._watch is not None and folder.name == self._checkpoint_name:
            with results.faults.tolerating(f"Writing to {folder}"):
                weights = weights_checksum(self._watch.loop.runtime)
                if results.faults.is_rank_zero:
                    results.store_copies()
                    write_state(folder / f"geometry{self._suffix}.pt", results.state_dict(), weights)
        return result

    def _abandon(self, status: str) -> None:
        if self._watch is not None:
            self._watch.abandon(status)
        self._end_watch()

    def _resume(self, runtime: Runtime) -> None:
        faults, ranks = self._results.faults, runtime.ranks
        folder = self._resumed_folder or Path(self._trainer.args.output_dir or "") / self._checkpoint_name
        with faults.on_all_ranks(ranks, "Reading the state in the checkpoint"):
            weights, file = weights_checksum(runtime), folder / f"geometry{self._suffix}.pt"
            saved = ranks.broadcast(read_state(file, weights) if ranks.rank == 0 else "")
            if isinstance(saved, str):
                faults.note([Note(f"The curves start anew, since {saved}")])
            else:
                self._results.load_state_dict(saved)

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        loop = TrainerLoop(self._trainer, self._suffix, train_dataloader)
        self._results.options.check_model(loop.runtime.model)
        self._results.faults.is_rank_zero = state.is_world_process_zero
        # `auto_find_batch_size` begins again after each attempt. Until one makes an update, it is all the same run.
        if self._watch is not None and not self._has_updated:
            self._end_watch()
        else:
            self._abandon("ended for lack of memory")
            self._results.start_anew(state.global_step)
            if state.global_step > 0:
                self._resume(loop.runtime)
        self._has_updated = False
        self._watch = Watch(self._results, loop, progress_of(self._trainer))
        self._watch.begin()
        if state.global_step > 0:  # A checkpoint on preemption comes before the measurement of its step.
            self._after_step(float(state.epoch).is_integer())

    def _after_step(self, epoch_ends: bool) -> None:
        if self._watch is not None:
            self._watch.after_step(progress_of(self._trainer), epoch_ends, self._trainer.control.should_training_stop)

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_updated = True
        # An epoch's measurement is taken here already, ahead of a checkpoint of the same step.
        self._after_step(float(state.epoch).is_integer())

    @override
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(True)

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # The Trainer logs its totals once it has stopped, for whatever reason, and before it loads the best weights.
        if self._watch is not None and "train_runtime" in (logs or ()):
            self._watch.measure_last()

    @override
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._watch is not None:
            if not args.load_best_model_at_end:  # Else the weights are no longer those of this step.
                self._watch.measure_last()
            self._watch.finish()
        self._end_watch()
