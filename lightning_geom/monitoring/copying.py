"""Copying batches on their way to the model: for a probe that cannot be drawn, and for the check of training data."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from lightning_geom._errors import first_line
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.tracker import ProbeTracker
from lightning_geom.measurement.training_inputs import measure_training_inputs, score_training_batches
from lightning_geom.monitoring.loop import Loop, Passing
from lightning_geom.probing.data import ProbeData, copied_data
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.samples.packed_texts import count_texts
from lightning_geom.runtime.batches import Batch, count_samples, host_copy, is_sequence, main_field, primary, tensors

_MOST_SAMPLES = 1024
_MOST_UPDATES = 64
_REPLAYED_SAMPLES = 256
_MEMORY_FRACTION = 1 / 16


def _copy_passing(batch: Any, earlier: list[Batch], batch_size: int | None, device: torch.device) -> Batch:
    """Copy a batch on its way to the model, after the `earlier` ones."""
    # A loader's first batch is full, and so shows whether time comes before the samples.
    first = tensors(main_field(primary(earlier[0].data if earlier else batch)))[:1]
    own = tensors(main_field(primary(batch)))
    is_time_first = any(is_sequence(x) and len(x) != batch_size and x.shape[1] == batch_size for x in first)
    count = count_texts(batch) or (own[0].shape[1] if is_time_first else count_samples(batch))
    on_host = [number for number, tensor in enumerate(tensors(batch)) if tensor.is_cpu and device.type != "cpu"]
    return Batch(host_copy(batch), count, transferred=True, on_host=frozenset(on_host))


class Feed:
    """The data of one probe: data that can be indexed, or else copies of the first batches that pass.

    Args:
        restored: The batches that an earlier run copied. They are the probe again, however few they are.

    Attributes:
        is_collecting: Whether batches are still being copied, so that measurements must wait.
    """

    def __init__(self, loop: Loop, source: ProbeData | Passing, options: Options, restored: Sequence[Batch]) -> None:
        self._runtime = loop.runtime
        self._options = options
        self._copies = list(restored)
        self._has_enough = False
        self.is_collecting = False
        if isinstance(source, Passing):
            self._batch_size = loop.batch_size(source.split)
            self.is_collecting = loop.runtime.ranks.broadcast(not restored)
            source = copied_data(self._copies, options.probe_size, loop.runtime.ranks, source.origin, source.split)
        self.data = source

    def offer(self, batch: Any, split: str) -> None:
        """Copy a batch that is on its way to the model. Ranks may get different numbers of them, so none is asked."""
        if not self.is_collecting or split != self.data.split or self._runtime.ranks.rank != 0 or self._has_enough:
            return
        self._has_enough = True  # Also if this fails.
        self._copies.append(_copy_passing(batch, self._copies, self._batch_size, self._runtime.device))
        if (held := sum(copy.bytes for copy in self._copies)) > self._options.max_bytes:
            self._copies.clear()
            self._options.check_memory(held, "a smaller `probe_size`")
        self._has_enough = sum(copy.count for copy in self._copies) >= self._options.probe_size

    def stop_if_complete(self) -> None:
        """Stop collecting if the first rank has enough. Call at a point that all ranks reach."""
        if self.is_collecting and self._runtime.ranks.first_number(self._has_enough):
            self.is_collecting = False

    def stop(self, split: str | None = None) -> None:
        """Make do with the batches so far, if they are of that split or no split is given."""
        if split in (None, self.data.split):
            self.is_collecting = False


class TrainingCheck:
    """Measures the inputs of the first training batches once, to compare them with the probe's.

    No loader is read and no other step is run, so it can do no harm that the measurements do not. It is nothing that
    the user asked for, so a failure is only mentioned at the end.

    Args:
        training_probe: Its samples stand in for the batches of a loop that shows none.

    Attributes:
        failure: Why it could not run, or "".
    """

    KINDS = ("data_mismatch", "labels_uninformative", "unshuffled", "label_mismatch", "leak")  # Those that read it.

    def __init__(self, loop: Loop, main: ProbeTracker, options: Options, training_probe: ProbeTracker | None) -> None:
        self._loop = loop
        self._main = main
        self._options = options
        self._training_probe = training_probe
        self._batch_size = loop.batch_size("train")
        self._size = min(_MOST_SAMPLES, options.probe_size)
        self._batches: list[Batch] = []
        self._is_collecting = loop.runtime.ranks.rank == 0
        self._has_seen_training = training_probe is not None
        self._due_step: float | None = None
        self.failure = ""

    def offer(self, batch: Any) -> None:
        self._has_seen_training = True
        if not self._is_collecting:
            return
        self._is_collecting = False
        try:
            self._batches.append(_copy_passing(batch, self._batches, self._batch_size, self._loop.runtime.device))
        except Exception as error:  # A batch may be any object, with its own way to copy itself.
            self.failure = first_line(error)
            return
        with_one_more = sum(each.bytes for each in self._batches) + self._batches[-1].bytes
        has_room = with_one_more <= _MEMORY_FRACTION * self._options.max_bytes
        self._is_collecting = has_room and sum(each.count for each in self._batches) < self._size

    def is_due(self, step: int, is_last_chance: bool) -> bool:
        """Return whether to `run` now. Call at points that all ranks reach."""
        if self._due_step is None:  # The ranks agree on a step once, and not at each.
            updates = math.ceil(self._size / max(1, sum(batch.count for batch in self._batches)))
            self._due_step = step - 1 + self._loop.runtime.ranks.first_number(min(_MOST_UPDATES, updates))
        is_possible = bool(self._main.history) and self._due_step < math.inf
        return is_possible and (step >= self._due_step or is_last_chance)

    def _training_reader(self) -> ProbeReader:
        if self._training_probe is not None:
            return self._training_probe.reader.for_inputs_of(None)
        ranks, origin = self._loop.runtime.ranks, "the first training batches"
        data = copied_data(self._batches, self._options.probe_size, ranks, origin, "train")
        return self._main.reader.for_inputs_of(data)

    def _measure(self, step: int) -> Snapshot:
        reader, ranks = self._main.reader, self._loop.runtime.ranks
        is_held_out = reader.data.split == "validation" and not self._loop.validates_on_training_data()
        held_out = reader if ranks.broadcast(is_held_out) else None
        return measure_training_inputs(self._training_reader(), held_out, self._options, step)

    def replay(self, step: int) -> Snapshot | None:
        """Return the score of the training samples in evaluation mode, or None if that fails."""
        with suppress(Exception), self._loop.runtime.ranks.together():  # The check then says what it lacks.
            return score_training_batches(self._training_reader(), step)
        return None

    def run(self, step: int) -> Snapshot | None:
        """Return the snapshot of the training inputs, or None if that fails."""
        self._is_collecting = False
        self._due_step = math.inf
        try:
            with self._loop.runtime.ranks.together():
                snapshot = self._measure(step)
        except Exception as error:  # The step may refuse training batches in any way, and training must go on.
            if self._has_seen_training:  # `stop_on` may end a fit before its first batch.
                self.failure = self.failure or first_line(error)
            return None
        finally:
            # Only BatchNorm's statistics can give cause for a replay, for which a few samples do.
            kept = _REPLAYED_SAMPLES if self._main.history[-1].observations.get("batch_norm") else 0
            self._batches = self._batches[: math.ceil(kept / self._batches[0].count)] if self._batches else []
        self.failure = ""
        return snapshot
