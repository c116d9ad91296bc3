"""What a tensor of a trial pass was computed from."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_


@dataclass(frozen=True)
class Lineage:
    """Where a tensor comes from. A field is a tensor of the batch, and an entry a tensor that entered the network.

    Attributes:
        fields: The numbers of the fields that it is computed from.
        copied_fields: Those of them whose values it still holds, at most rescaled.
        entries: The numbers of the entries that it is computed from.
        aligned_entries: Those of them whose positions it keeps, as attention keeps those of its query.
        top_calls: The numbers of the step's own calls of modules that it went through.
        modules: A bit for each module with a weight matrix that it went through.
        depth: The most layers of weights on any way here.
        width: The output width of the last of those layers.
        channels_first: Whether that layer was a convolution.
        joins_views: Whether several batches were concatenated along the first axis.
        joins_columns: Whether several inputs were concatenated along another axis.
        is_noise: Whether it holds random numbers and no data.
        is_processed: Whether its data went through anything but copies and operations with noise.
        is_mixed_on_purpose: Whether it went through an operation whose very job is to combine samples.
        routed_length: The length of a first axis that holds only some samples, as in a mixture of experts.
    """

    fields: frozenset[int] = frozenset()
    copied_fields: frozenset[int] = frozenset()
    entries: frozenset[int] = frozenset()
    aligned_entries: frozenset[int] = frozenset()
    top_calls: frozenset[int] = frozenset()
    modules: int = 0
    depth: int = 0
    width: int | None = None
    channels_first: bool = False
    joins_views: bool = False
    joins_columns: bool = False
    is_noise: bool = False
    is_processed: bool = False
    is_mixed_on_purpose: bool = False
    routed_length: int | None = None


UNTRACED = Lineage()


def merge(parts: list[Lineage]) -> Lineage:
    """Return the lineage of a tensor that is computed from tensors with these lineages."""
    if len(parts) == 1:
        return parts[0]
    deepest = max(parts, key=lambda part: part.depth)

    def union(name: str) -> frozenset[int]:
        return frozenset().union(*(getattr(part, name) for part in parts))

    if deepest.depth:  # Inside the network the first operand decides the positions, as a query does.
        aligned = next((part.aligned_entries for part in parts if part.aligned_entries), frozenset())
    else:
        aligned = union("aligned_entries")
    return replace(
        deepest,
        fields=union("fields"),
        copied_fields=union("copied_fields"),
        entries=union("entries"),
        aligned_entries=aligned,
        top_calls=union("top_calls"),
        modules=reduce(or_, (part.modules for part in parts)),
        is_noise=all(part.is_noise for part in parts),
        is_processed=any(part.is_processed for part in parts),
        is_mixed_on_purpose=any(part.is_mixed_on_purpose for part in parts),
        routed_length=next((part.routed_length for part in parts if part.routed_length is not None), None),
        joins_views=any(part.joins_views for part in parts),
        joins_columns=any(part.joins_columns for part in parts),
    )
