"""What counts as class labels."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import check_same_rows

Labels = Tensor | Sequence[int] | Sequence[str]


def class_labels(value: Any) -> list[int] | list[str] | None:
    """One class per sample from integers, one-hot rows or strings; None for any other target."""
    if isinstance(value, Tensor):
        if value.ndim == 2 and value.shape[1] > 1:
            one_hot = bool(((value == 0) | (value == 1)).all() and (value.sum(1) == 1).all())
            return value.to(torch.uint8).argmax(1).tolist() if one_hot else None
        if value.ndim not in (1, 2) or value.is_floating_point() or value.is_complex():
            return None
        return value.flatten().long().tolist()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return None
    if all(isinstance(item, str) for item in value) or all(isinstance(item, int) for item in value):
        return list(value)
    return None


def _code(name: str) -> int:
    # A hash gives a name the same number in every batch and on every rank.
    return int.from_bytes(
        hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=8).digest(), "little", signed=True
    )


def label_codes(labels: Labels, rows: Tensor) -> Tensor:
    """Labels as one int64 per row, on the rows' device."""
    classes = class_labels(labels)
    if classes is None:
        found = f"{labels.dtype} of shape {tuple(labels.shape)}" if isinstance(labels, Tensor) else type(labels)
        raise ValueError(
            f"`labels` must be integers, one-hot rows or strings, one per row of the features {tuple(rows.shape)}; "
            f"got {found}. If they are classes stored as floats, pass `labels.long()`."
        )
    codes = torch.tensor([_code(c) if isinstance(c, str) else c for c in classes], dtype=torch.long)
    check_same_rows(rows, labels if isinstance(labels, Tensor) else codes, "labels")
    return codes.to(rows.device)
