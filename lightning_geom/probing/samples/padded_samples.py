"""Spotting a sample that looks padded, before it is known what the padding is."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_geom.runtime.batches import Batch, sample_axes, tensors


def _end_runs(sequences: Tensor) -> Tensor:
    """Return, for each sample, how often the entry at one of its ends repeats. Positions lie along the second axis."""
    runs = torch.zeros(len(sequences), dtype=torch.long, device=sequences.device)
    for end, beside in ((0, 1), (-1, -2)):
        if (sequences[:, end] == sequences[:, beside]).reshape(len(sequences), -1).all(1).any():
            is_same = (sequences == sequences[:, end, None]).reshape(*sequences.shape[:2], -1).all(2)
            from_end = is_same if end == 0 else is_same.flip(1)
            runs = runs.maximum(from_end.cumprod(1).sum(1))
    return runs.where(runs < sequences.shape[1], 0)  # A constant row, such as a mask of ones, is not padded.


def _runs_by_field(batch: Batch) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Yield the end runs of each field that could hold sequences, along each axis that could be their positions."""
    if not any(tensor.ndim in (2, 3) for tensor in tensors(batch.data)):
        return
    for number, field in enumerate(tensors(batch.data if batch.rows is None else batch.load())):
        if field.layout != torch.strided or field.is_nested or field.ndim not in (2, 3) or field.numel() == 0:
            continue
        for sample_axis in sample_axes([field.shape], [batch.count])[:1]:
            samples_first = field.detach().movedim(sample_axis, 0)
            for axis in range(1, field.ndim):
                if samples_first.shape[axis] > 2:
                    yield (number, axis), _end_runs(samples_first.movedim(axis, 1))


def more_padded_sample(batches: Iterable[Batch], trials: Sequence[Batch]) -> tuple[int, int] | None:
    """Return the batch number and the row of a sample with much more padding than any in `trials` has, if there is one.

    Most texts may be cut to the full length, and the trials would then show no padding at all.
    """
    in_trials: dict[tuple[int, int], int] = {}
    for trial in trials:
        for key, runs in _runs_by_field(trial):
            in_trials[key] = max(in_trials.get(key, 0), int(runs.max()))
    longest = 0
    found = None
    for number, batch in enumerate(batches):
        for key, runs in _runs_by_field(batch):
            # A token may repeat by chance.
            if in_trials.get(key, 0) <= 2 and int(runs.max()) > max(longest, in_trials.get(key, 0), 1):
                longest = int(runs.max())
                found = number, int(runs.argmax())
    return found
