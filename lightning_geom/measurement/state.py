"""What a tracker remembers of a run, and its form in a checkpoint."""

import gzip
import json
import uuid
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_geom.measurement.encoding import decode, encode
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.samples.batches import Batch, tensors
from lightning_geom.probing.samples.probe import Probe

STATE_VERSION = 1
# Older snapshots, but for the first, go into a checkpoint without their histograms.
_WHOLE_SNAPSHOTS = 64
_TENSOR_BYTES = 46_000_000


def _is_plain(value: Any) -> bool:
    """Whether `weights_only=True` can load it."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (Tensor, str, int, float, bool, type(None))


def _bytes_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def _compress(snapshot: Snapshot, whole: bool) -> bytes:
    return gzip.compress(json.dumps(encode(snapshot, whole)).encode() + b"\n", compresslevel=6, mtime=0)


def _snapshots(packed: Tensor) -> list[Snapshot]:
    return [decode(json.loads(line)) for line in gzip.decompress(packed.cpu().numpy().tobytes()).splitlines()]


@dataclass
class State:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    history: list[Snapshot] = field(default_factory=list)
    baseline: Snapshot | None = None
    start: dict[str, Tensor] = field(default_factory=dict)
    probe_identity: str = ""
    copied: list[Batch] = field(default_factory=list)  # A probe from a stream, which cannot be drawn again.
    streamed: Probe | None = None  # One from a stream that the user gave. It lasts for a second `fit`.
    _compressed: dict[tuple[int, bool], bytes] = field(default_factory=dict)

    def state_dict(self, complete: bool = False) -> dict[str, Any]:
        """Builtins and tensors only, so that the checkpoint loads where this package is missing."""
        old = range(1, 0 if complete else len(self.history) - _WHOLE_SNAPSHOTS)
        keys = [(number, number not in old) for number in range(len(self.history))]
        self._compressed = {key: self._compressed.get(key) or _compress(self.history[key[0]], key[1]) for key in keys}
        copied = [[batch.data, batch.count] for batch in self.copied]
        size = sum(tensor.nbytes for tensor in [*self.start.values(), *tensors([data for data, _ in copied])])
        return {
            "version": STATE_VERSION,
            "run_id": self.run_id,
            "history": _bytes_tensor(b"".join(self._compressed.values())),
            "baseline": _bytes_tensor(_compress(self.baseline, True) if self.baseline else b""),
            "start": dict(self.start),
            "probe_identity": self.probe_identity,
            "copied": copied if self.history and size <= _TENSOR_BYTES and _is_plain(copied) else [],
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "State":
        if state["version"] > STATE_VERSION:
            raise ValueError(
                f"The state's version is {state['version']}, and this one reads up to {STATE_VERSION}. "
                "Upgrade lightning_geom."
            )
        return cls(
            run_id=state["run_id"],
            history=_snapshots(state["history"]),
            baseline=next(iter(_snapshots(state["baseline"])), None),
            start={name: tensor.cpu() for name, tensor in state["start"].items()},
            probe_identity=state["probe_identity"],
            copied=[Batch(data, count, transferred=True) for data, count in state["copied"]],
        )
