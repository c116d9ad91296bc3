"""Finding out which tokens of a padded sequence are real."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_geom.probing.batches import fields, main_field, primary
from lightning_geom.probing.calling import forward_parameters

# In order of trust. A bare `mask` comes last, because its sign is only a convention.
MASK_KINDS = (
    "attention_mask",
    "src_key_padding_mask",
    "key_padding_mask",
    "tgt_key_padding_mask",
    "padding_mask",
    "packed lengths",
    "padding_idx",
    "mask",
)


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, in the order of the signature."""
    names = [p.name for p in forward_parameters(module) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    given = {names[k] if k < len(names) else f"argument {k}": value for k, value in enumerate(args)} | kwargs
    return {name: given[name] for name in [*names, *given] if name in given}


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """The padded, batch-first tensor and its mask."""
    padded, lengths = pad_packed_sequence(packed, batch_first=True)
    return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)


def find_masks(arguments: dict[Any, Any], module: nn.Module | None = None) -> dict[str, Tensor]:
    """Masks that are true at real tokens, by kind, from a module's arguments or the parts of a batch."""
    masks = {}
    for name, value in arguments.items():
        if isinstance(value, PackedSequence):
            masks["packed lengths"] = unpack(value)[1]
        elif isinstance(value, Tensor) and value.ndim == 2:
            if name in MASK_KINDS:
                masks[name] = value == 0 if "padding" in name else value != 0
            elif isinstance(module, nn.Embedding) and module.padding_idx is not None:
                masks["padding_idx"] = value != module.padding_idx
    return masks


def batch_masks(batch: Any) -> dict[str, Tensor]:
    parts = fields(main_field(primary(batch))) | fields(primary(batch))
    return find_masks({name: value for name, value in parts.items() if name == "attention_mask"})
