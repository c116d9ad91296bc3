"""What a checkpoint holds of a run. `docs/outputs.md` describes it."""

import gzip
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_geom.findings.review import Review
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.start.reference import CkaReference
from lightning_geom.measurement.state import State
from lightning_geom.measurement.weights import ModuleWeights
from lightning_geom.runtime.batches import Batch
from lightning_geom.storage.encoding import decode_findings, decode_steps, encode, encode_steps
from lightning_geom.storage.run import MAIN
from lightning_geom.training.record import StepRecord

STATE_VERSION = 4
# Older snapshots, but for the first, go into a checkpoint without their histograms.
_WHOLE_SNAPSHOTS = 64

ReadSnapshot = Callable[[dict[str, Any]], Snapshot]


class Unfinished(NamedTuple):
    """A measurement that was still to come when a checkpoint was saved. `epoch` is None if that is not known."""

    step: int
    epoch: int | None


@dataclass
class RunState:
    """All that a run needs to go on.

    Attributes:
        probes: The measurements of each, by name.
        training: The inputs of the first training batches.
        last_scheduled: The last step that a schedule by steps made due.
    """

    probes: dict[str, State]
    review: Review = field(default_factory=Review)
    warnings: list[str] = field(default_factory=list)
    training: Snapshot | None = None
    steps: StepRecord = field(default_factory=StepRecord)
    last_scheduled: int = 0
    unfinished: Unfinished | None = None


def _bytes_tensor(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _compress(snapshot: Snapshot | None, distributions: bool = True) -> bytes:
    if snapshot is None:
        return b""
    return gzip.compress(json.dumps(encode(snapshot, distributions)).encode() + b"\n", compresslevel=6, mtime=0)


def _snapshots(packed: Tensor | None, read: ReadSnapshot) -> list[Snapshot]:
    lines = [] if packed is None else gzip.decompress(packed.cpu().numpy().tobytes()).splitlines()
    return [read(json.loads(line)) for line in lines]


def _compressed_history(state: State, is_whole: bool) -> bytes:
    first_whole = 0 if is_whole else len(state.history) - _WHOLE_SNAPSHOTS
    keys = [(number, number == 0 or number >= first_whole) for number in range(len(state.history))]
    state.compressed = {key: state.compressed.get(key) or _compress(state.history[key[0]], key[1]) for key in keys}
    return b"".join(state.compressed.values())


def _encode_probe(state: State, complete: bool) -> dict[str, Any]:
    cka = state.cka
    return {
        "version": STATE_VERSION,
        "run_id": state.run_id,
        "history": _bytes_tensor(_compressed_history(state, complete)),
        "baseline": _bytes_tensor(_compress(state.baseline)),
        "start": dict(cka.layers) if complete and cka.key is None else {},
        "sealed_start": cka.for_checkpoint(),
        "key_version": 3 if cka.old_key is None else 2,
        "key_drawn_as": cka.key_drawn_as and list(cka.key_drawn_as),
        "probe_identity": state.probe_identity,
        "settings": dict(state.settings),
        "folder": state.copies_folder,
        "description": state.description,
        "unmoved": state.unmoved and dict(state.unmoved),
        "first_weights": {
            name: [norm, torch.tensor(sample, device="cpu")] for name, (norm, sample) in state.first_weights.items()
        },
        "copied": [batch.as_plain() for batch in state.storable_copies] if complete else [],
    }


def encode_state(state: RunState, complete: bool = False) -> dict[str, Any]:
    """Return builtins and tensors only, so that a checkpoint loads where this package is missing.

    It holds no sample, unless it is to be `complete`, for another process of this job.
    """
    probes = {name: _encode_probe(each, complete) for name, each in state.probes.items()}
    return probes.pop(MAIN) | {
        "probes": probes,
        "findings": [asdict(finding) for finding in state.review.findings],
        "checks": dict(state.review.checks),
        "reviewed": state.review.settled,
        "warnings": list(state.warnings),
        "training": _bytes_tensor(_compress(state.training)),
        "steps": encode_steps(state.steps),
        "last_scheduled": state.last_scheduled,
        "due": state.unfinished and state.unfinished.step,
        "due_epoch": state.unfinished and state.unfinished.epoch,
    }


def decode_probe(saved: dict[str, Any], read: ReadSnapshot) -> State:
    cka = CkaReference(
        layers={name: rows.cpu() for name, rows in saved["start"].items()},
        encrypted=dict(saved["sealed_start"]),
        key_drawn_as=saved["key_drawn_as"] and tuple(saved["key_drawn_as"]),
    )
    return State(
        run_id=saved["run_id"],
        history=_snapshots(saved["history"], read),
        baseline=next(iter(_snapshots(saved["baseline"], read)), None),
        cka=cka,
        probe_identity=saved["probe_identity"],
        settings=dict(saved["settings"]),
        description=saved["description"],
        copies=[Batch.from_plain(*batch) for batch in saved["copied"]],
        copies_folder=saved["folder"],
        unmoved=saved["unmoved"] and dict(saved["unmoved"]),
        first_weights={
            name: ModuleWeights(norm, sample.cpu().numpy()) for name, (norm, sample) in saved["first_weights"].items()
        },
    )


def decode_state(saved: dict[str, Any], probes: dict[str, State], read: ReadSnapshot) -> RunState:
    """Return the run around its decoded probes. `migrations.read_state` does both, for every release."""
    return RunState(
        probes=probes,
        review=Review(decode_findings(saved["findings"]), dict(saved["checks"]), saved["reviewed"]),
        warnings=list(saved["warnings"]),
        training=next(iter(_snapshots(saved["training"], read)), None),
        steps=decode_steps(saved["steps"]),
        last_scheduled=saved["last_scheduled"],
        unfinished=None if saved["due"] is None else Unfinished(saved["due"], saved["due_epoch"]),
    )
