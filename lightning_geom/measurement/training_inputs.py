"""Measuring the network's inputs on training batches, for the findings that compare those with the probe."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._splits import order_statistics, overlap_statistics, twin_statistics
from lightning_geom.measurement.layers.evaluator import Evaluator, SnapshotRequest
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import PredictionFacts, Snapshot
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.reading.capture import Wanted
from lightning_geom.probing.reading.sketch import Sketch

# Copies stay copies in any sketch, and this width keeps most neighbours.
_WIDTH = 1023
_MOST_ROWS = 2048


def _input_rows(reader: ProbeReader) -> Tensor:
    """Return a row for each sample with all inputs of the network, in host memory."""
    names = [layer.name for layer in reader.plan.layers if layer.is_input]
    rows = reader.read(Wanted(destinations=reader.on_all_ranks(names), sketch=Sketch(_WIDTH, reader.options.seed))).rows
    return torch.cat([rows[name].cpu().double() for name in names], 1)


def _batch_statistics(training: ProbeReader, held_out: ProbeReader | None) -> dict[str, float]:
    is_in_order = bool(training.data.copies)  # A probe's own samples are drawn at random, in batches of our choice.
    found = {"batch_size": float(training.probe.counts[0])} if is_in_order else {}
    if training.plan.tokens is not None:
        return found
    rows = _input_rows(training)
    assert training.labels is not None
    labels = training.labels
    classes = labels.column if labels.column is not None and labels.targets is None else labels.classes
    if classes is not None:
        with full_precision():
            found |= order_statistics(rows, classes) if is_in_order else {"classes": float(len(set(classes)))}
    if labels.classes is not None:
        found |= twin_statistics(rows, labels.classes)
    if held_out is None:
        return found
    stride = -(-held_out.probe.size // _MOST_ROWS)
    other_rows = _input_rows(held_out)[::stride]
    assert held_out.labels is not None
    other_classes = held_out.labels.classes and held_out.labels.classes[::stride]
    with full_precision():
        found |= overlap_statistics(rows, other_rows, training.labels.classes, other_classes)
    return found | {"held_out": float(len(other_rows))}


def measure_training_inputs(
    training: ProbeReader, held_out: ProbeReader | None, options: Options, step: int
) -> Snapshot:
    """Return a snapshot of the inputs that `training` reads, with their overlap with the samples of `held_out`."""
    options = replace(options, metrics=["knn_accuracy", "knn_r2"])
    statistics = training.runtime.ranks.broadcast(_batch_statistics(training, held_out))
    request = SnapshotRequest(input_statistics=True, score=False, fields={"step": step, "batches": statistics})
    return Evaluator(training, options, raises=True).measure(request).snapshot


def score_training_batches(training: ProbeReader, step: int) -> Snapshot:
    """Return a snapshot that has only the model's score, in evaluation mode, on the samples that `training` reads."""
    names = [layer.name for layer in training.plan.layers]
    sketch = Sketch(_WIDTH, training.options.seed)
    training.read(Wanted(destinations=dict.fromkeys(names, range(1)), sketch=sketch, score=True))
    score = training.score
    return Snapshot(step=step, output=score.output, predictions=cast(PredictionFacts, score.predictions))
