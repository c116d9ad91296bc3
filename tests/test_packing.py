"""What ranks send each other arrives as it was."""

import pickle

import pytest
import torch

from lightning_geom.runtime.ranks.group import pack, unpack

TENSORS = {
    "scalar": torch.tensor(1.5),
    "odd bytes": torch.tensor([True, False, True]),
    "bfloat16": torch.randn(3, 5).bfloat16(),
    "conjugated": torch.randn(4, dtype=torch.complex128).conj(),
    "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "expanded": torch.randn(1, 3).expand(4, 3),
    "slice": torch.arange(1000)[5:50:3],
    "empty": torch.empty(0, 3),
    "with gradient": torch.randn(3, requires_grad=True),
    "sparse": torch.eye(3).to_sparse(),
}


def test_tensors_keep_their_values_types_and_order_in_memory():
    value = {"first": TENSORS, "again": TENSORS["bfloat16"], "text": "é"}
    padded = torch.cat([pack(value, None), torch.ones(7, dtype=torch.uint8)])
    found = unpack(padded)
    padded.zero_()
    torch.testing.assert_close(found["first"], TENSORS, atol=0, rtol=0)
    assert found["again"] is found["first"]["bfloat16"] and found["text"] == "é"
    assert found["first"]["channels last"].stride() == TENSORS["channels last"].stride()
    assert found["first"]["with gradient"].requires_grad


def test_what_cannot_be_pickled_fails_before_it_is_sent():
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pack(lambda: None, None)
