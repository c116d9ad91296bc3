"""Which samples are equal as a whole. The model may see less: a crop, a text's start, or "unknown" for its script."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_geom.auditing import items
from lightning_geom.auditing.splits import SplitRows
from lightning_geom.functional._audit import first_equal
from lightning_geom.functional._duplicates import Originals
from lightning_geom.functional._groups import linked

_SENTENCE_MARKS = re.compile(r"(?<!\d)[.,!?…。]+(?=\s|$)")  # After a digit, as in "5!", they may be mathematics.
_SENTENCE_WORDS = 3


def folded(text: str) -> str:
    """Return a text without its spacing and, if it is a sentence, without case and the marks that end clauses.

    A shorter one may be a name or a formula, in which those matter.
    """
    text = unicodedata.normalize("NFC", text)
    if len(text.split()) >= _SENTENCE_WORDS:
        text = _SENTENCE_MARKS.sub("", text.lower()).strip() or text
    return " ".join(text.split())


def _hash(*parts: str | bytes) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") + b"\0" if isinstance(part, str) else part)
    return int.from_bytes(digest.digest(), "little", signed=True)


def _contents(split: SplitRows, numbers: Tensor) -> Iterator[tuple[Any, list[Any]]]:
    indices = [split.source.indices[sample] for sample in split.usable[numbers].tolist()]
    return zip(indices, list(items.contents(split.source, indices)), strict=True)


def _text_hashes(split: SplitRows) -> Tensor:
    """Return a hash of the folded texts of each item that the model reads as those texts alone. Others get 0."""

    def as_given_and_folded(parts: list[Any]) -> tuple[int, int]:
        is_all_text = len(items.texts(parts)) == len(parts) and any(parts)
        return (_hash(*parts), _hash(*map(folded, parts))) if is_all_text else (0, 0)

    own = split.shard.numbers
    hashes = own.new_zeros(len(own), 2)
    if split.takes_tokens and any(as_given_and_folded(parts)[0] for _, parts in _contents(split, own[:2])):
        hashes = own.new_tensor(
            [as_given_and_folded(parts) for some in own.split(4096) for _, parts in _contents(split, some)]
        )
    as_given, as_folded = split.shard.joined(hashes).unbind(1)
    # If the same texts give the model different inputs, then it reads something else.
    decide_the_input = (split.hashes[first_equal(as_given)] == split.hashes)[as_given != 0].all()
    return as_folded * decide_the_input


def _whole_hash(split: SplitRows, index: Any, parts: list[Any]) -> int | None:
    """Return a hash of a sample's whole picture or its longest text, if the data set has one."""
    if (image := items.picture(split.source, index, parts)) is not None:
        return _hash(str(image.size), image.tobytes())
    texts = items.texts(parts) if split.takes_tokens else []
    # These texts have the same tokens, so their case and spacing mean nothing to the model.
    return _hash("".join(unicodedata.normalize("NFC", max(texts, key=len)).lower().split())) if texts else None


def _told_apart(splits: Sequence[SplitRows], starts: Sequence[int], by_input: Tensor) -> Tensor:
    """Return each sample's first equal, among those with the same input. Only such samples are read again."""
    is_repeated = by_input.bincount()[by_input] > 1
    wholes: dict[int, dict[int, int | None]] = defaultdict(dict)
    for split, start, end in zip(splits, starts, starts[1:], strict=False):
        for some in is_repeated[start:end].nonzero()[:, 0].split(256):
            for number, (index, parts) in zip(some.tolist(), _contents(split, some), strict=True):
                wholes[int(by_input[start + number])][start + number] = _whole_hash(split, index, parts)
    by_sample = by_input.clone()
    for members in (each for each in wholes.values() if None not in each.values()):
        firsts: dict[int | None, int] = {}
        by_sample[list(members)] = by_input.new_tensor([firsts.setdefault(key, k) for k, key in members.items()])
    return by_sample


def find_originals(splits: Sequence[SplitRows], starts: Sequence[int]) -> Originals:
    """Return the originals of all usable samples, of which each split's first is in `starts`. All ranks call it."""
    ranks = splits[0].shard.peers
    by_input = first_equal(torch.cat([split.hashes for split in splits]))
    by_sample = ranks.broadcast(_told_apart(splits, starts, by_input) if ranks.rank == 0 else by_input)
    by_text = torch.cat([_text_hashes(split) for split in splits])
    has_text = by_text.nonzero()[:, 0]
    return Originals(by_input, linked(by_sample, has_text, first_equal(by_text)[has_text]))
