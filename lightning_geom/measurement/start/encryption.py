"""Encrypting the CKA reference with a key that only the probe's own samples give.

A layer's rows, or their Gram matrix, give away the samples, and people publish checkpoints. Whoever resumes a run has
the samples anyway. Each tensor is XORed with SHAKE-256 of the key and a nonce of its own.
"""

import hashlib
import os
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.samples.probe import Batching, Probe
from lightning_geom.runtime.batches import Batch, fields, label_columns, label_fields, tensors

Encrypted = dict[str, Any]


def _xor(data: Tensor, key: bytes, nonce: str) -> Tensor:
    keystream = hashlib.shake_256(key + nonce.encode()).digest(len(data))
    return data ^ torch.frombuffer(bytearray(keystream), dtype=torch.uint8)


def _key_check(key: bytes, nonce: str) -> str:
    return hashlib.sha256(b"check" + key + nonce.encode()).hexdigest()


def encrypt(tensor: Tensor, key: bytes) -> Encrypted:
    """Return a tensor of floats as builtins and a tensor of bytes."""
    nonce = os.urandom(16).hex()
    data = _xor(tensor.contiguous().flatten().view(torch.uint8), key, nonce)
    layout = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    return layout | {"nonce": nonce, "check": _key_check(key, nonce), "data": data}


def decrypt(encrypted: Encrypted, key: bytes | None) -> Tensor | None:
    """Return the tensor, or None if the key is not the one that it was encrypted with."""
    if key is None or encrypted["check"] != _key_check(key, encrypted["nonce"]):
        return None
    data = _xor(encrypted["data"].cpu(), key, encrypted["nonce"])
    return data.view(getattr(torch, encrypted["dtype"])).view(encrypted["shape"])


# A file name, or an identifier such as "img_0001".
_NAME = re.compile(r".*\.\w{1,5}|\S*\d")


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield the tensors, arrays, strings, numbers and opaque objects inside a batch of any structure."""
    if value is None or isinstance(value, Tensor | str | bytes | int | float | PurePath):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value  # Held, so that no later object gets its `id`.
        if hasattr(value, "__array__") or hasattr(type(value), "__array_interface__"):  # NumPy, pandas and PIL.
            array = np.asarray(value)
            yield from _contents(array.tolist(), seen) if array.dtype == object else [array]
        elif parts := list(value) if isinstance(value, list | tuple) else list(fields(value).values()):
            for part in parts:
                yield from _contents(part, seen)
        else:
            yield value


def tensor_bytes(tensor: Tensor) -> Any:
    dense = tensor.detach().cpu().resolve_conj().flatten().contiguous()
    return dense.view(torch.uint8).numpy() if dense.numel() else b""


def _as_bytes(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        if value.is_nested:
            return [tensor_bytes(part) for part in value.unbind()]
        if value.layout != torch.strided:
            sparse = value.to_sparse().coalesce()
            return [tensor_bytes(sparse.indices()), tensor_bytes(sparse.values())]
        return [tensor_bytes(value.dequantize() if value.is_quantized else value)]
    if isinstance(value, np.ndarray):
        return [value.tobytes()]
    if isinstance(value, str | PurePath):
        # A requeued job may find its files in another folder.
        text = PurePath(value).name if PurePath(value).is_absolute() else str(value)
        return [text.encode(errors="backslashreplace")]
    return [pickle.dumps(value, protocol=4)]


def stored_data(batch: Batch) -> Any:
    return batch.data if batch.rows is None else batch.load()


def probe_key(probe: Probe) -> bytes | None:
    """Return a hash of everything in the probe's batches, or None if something in them cannot be read."""
    digest = hashlib.sha256()
    for number in sorted(probe.batches):
        for value in _contents(stored_data(probe.batches[number]), {}):
            try:
                parts = _as_bytes(value)
            except Exception:  # An object's own pickling may raise anything.
                return None
            for part in parts:
                digest.update(part)
    return digest.digest()


def only_names_samples(batch: Batch) -> bool:
    """Return whether a batch has, beside its labels, only an index or a file name for each sample.

    The samples themselves are then loaded by the model's step, and a key from such a batch could be guessed.
    """
    data = stored_data(batch)
    labels = {
        id(value) for value in label_fields(data).values() if len(tensors(value)) == 1 and tensors(value)[0].ndim == 1
    }
    classes = {label for column in label_columns(data).values() for label in column}
    for value in _contents(data, {}):
        if id(value) in labels or value is None or isinstance(value, int | PurePath):
            continue
        if isinstance(value, str) and (value in classes or _NAME.fullmatch(value)):
            continue
        if not isinstance(value, Tensor | np.ndarray):
            return False
        is_float = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
        if is_float or (value.numel() if isinstance(value, Tensor) else value.size) > batch.count:
            return False
    return True


def find_keys(
    reader: ProbeReader, drawn_as: tuple[Batching, int] | None, old_key: Callable[[Probe], bytes] | None
) -> tuple[bytes | None, bytes | None]:
    """Return the key for the CKA reference, and the key that a stored one has. Every rank must call it.

    The first is None if the batches do not hold their samples. Both are None on all ranks but the first.

    Args:
        drawn_as: How to batch the samples. Padding depends on that, and the reader's batches depend on the machine.
    """
    probe = reader.probe
    hashed = reader.data.draw(*drawn_as) if drawn_as and probe.drawn_as not in (None, drawn_as) else probe
    if reader.runtime.ranks.rank != 0:
        return None, None
    key = probe_key(hashed)
    stored_key = key if old_key is None else old_key(probe)
    # Ids that are embedded are the samples, however few they are.
    embeds_ids = all(layer.place.side == "output" for layer in reader.plan.layers if layer.is_input)
    return None if only_names_samples(probe.example) and not embeds_ids else key, stored_key
