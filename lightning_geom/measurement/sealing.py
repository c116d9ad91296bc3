"""Encrypting the start with a key that only the probe's own samples give.

A layer's rows, or their Gram matrix, give away the samples, and people publish checkpoints. Whoever resumes a run has
the samples anyway. Each tensor is XORed with a SHAKE-256 stream of the key and a nonce of its own.
"""

import hashlib
import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lightning_geom.probing.samples.batches import tensors
from lightning_geom.probing.samples.probe import Probe


def probe_key(probe: Probe) -> bytes:
    """A hash of the samples that does not depend on their batch size."""
    # Padding depends on the batches, but not in the trials, which are always the same few samples.
    batches = probe.trials if len(probe.shapes) > 1 else list(probe.batches.values())
    fields: dict[int, Any] = defaultdict(hashlib.sha256)
    for batch in batches:
        for number, tensor in enumerate(tensors(batch.data if batch.rows is None else batch.load())):
            if tensor.layout == torch.strided and tensor.ndim and len(tensor) == batch.count and tensor.numel():
                fields[number].update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    whole = [field.digest() for _, field in sorted(fields.items())]
    few = [
        t.detach().cpu().flatten().contiguous() for t in tensors(probe.trials[0].load()) if t.layout == torch.strided
    ]
    return hashlib.sha256(
        b"".join([*whole, *(t.view(torch.uint8).numpy().tobytes() for t in few if t.numel())])
    ).digest()


def _masked(data: Tensor, key: bytes, nonce: str) -> Tensor:
    stream = hashlib.shake_256(key + nonce.encode()).digest(len(data))
    return data ^ torch.frombuffer(bytearray(stream), dtype=torch.uint8)


def _check(key: bytes, nonce: str) -> str:
    return hashlib.sha256(b"check" + key + nonce.encode()).hexdigest()


def seal(start: Tensor, key: bytes) -> dict[str, Any]:
    nonce, data = os.urandom(16).hex(), start.contiguous().flatten().view(torch.uint8)
    return {"shape": list(start.shape), "nonce": nonce, "check": _check(key, nonce), "data": _masked(data, key, nonce)}


def unseal(sealed: dict[str, Any], key: bytes) -> Tensor | None:
    """None if the key is that of other samples."""
    if sealed["check"] != _check(key, sealed["nonce"]):
        return None
    return _masked(sealed["data"].cpu(), key, sealed["nonce"]).view(torch.float32).view(sealed["shape"])
