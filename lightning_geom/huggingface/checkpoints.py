"""The callback's part of a Trainer's checkpoint, and the check that it belongs to the weights beside it."""

import io
from pathlib import Path
from typing import Any

import torch

from lightning_geom.measurement.movement import checksum
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.state.tensors import local_part
from lightning_geom.storage.files import replace_file


def weights_checksum(runtime: Runtime) -> int:
    """Return a checksum of the model's float weights. It is the same after a cast to or from bfloat16.

    All ranks must call it for a sharded model. Otherwise one may do so alone, as when it is preempted.
    """
    parts = (local_part(weight).detach() for weight in runtime.model.parameters() if weight.is_floating_point())
    own = sum(int(checksum(part.bfloat16())) for part in parts if not part.is_meta and part.numel())
    return sum(runtime.ranks.gather(own)) if runtime.sharded else own


def write_state(file: Path, state: dict[str, Any], weights: int) -> None:
    buffer = io.BytesIO()
    torch.save(state | {"weights": weights}, buffer)
    replace_file(file, buffer.getvalue())


def read_state(file: Path, weights: int) -> dict[str, Any] | str:
    """Return the state that was saved with the weights that have this checksum, or else why there is none."""
    if not file.exists():
        return f"{file.parent} has no {file.name}"
    state = dict(torch.load(file, weights_only=True))
    # The checksum is optional in this format.
    return state if state.get("weights", weights) == weights else f"{file} was saved with other weights than these"
