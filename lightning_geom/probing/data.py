"""Where a probe's samples come from, and drawing them on the first rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from lightning_geom.probing.options import ReadingOptions
from lightning_geom.probing.samples.drawing import Draw, draw_probe
from lightning_geom.probing.samples.probe import Batching, Probe
from lightning_geom.probing.samples.sources import Source, is_iterable_only, largest_free_batch, open_source
from lightning_geom.runtime.batches import Batch
from lightning_geom.runtime.ranks.group import Ranks


@dataclass(frozen=True)
class ProbeData:
    """The data of one probe.

    Attributes:
        draw: Takes a batching and perhaps a batch size, and returns the probe. Every rank must call it.
        origin: What messages call the data.
        split: "train", "validation" or "test", if they are such data of a Trainer.
        can_rebatch: Whether `draw` gives the same samples when it is called again.
        largest_batch: The most samples in a batch, if the batch size is ours to choose.
        copies: The batches, if they were copied from training and cannot be drawn again.
        open: Gives the source that the probe's indices belong to.
        resized: Gives the same data for a smaller probe.
    """

    draw: Callable[[Batching, int | None], Probe]
    origin: str
    split: str | None = None
    can_rebatch: bool = False
    largest_batch: int | None = None
    copies: Sequence[Batch] = ()
    open: Callable[[], Source] | None = None
    resized: Callable[[int], "ProbeData"] | None = None


def _draw_on_first_rank(ranks: Ranks, draw: Callable[[], Probe]) -> Probe:
    """Return the first rank's probe. The others get their batches once it is known which they need."""
    with ranks.together():
        if ranks.world_size == 1:
            return draw()
        own = draw() if ranks.rank == 0 else None
        outline = ranks.broadcast(own and own.outline())
    return own or outline  # type: ignore[return-value]


def given_data(
    data: Any,
    options: ReadingOptions,
    ranks: Ranks,
    origin: str,
    split: str | None = None,
    batch_size: int | None = None,
) -> ProbeData:
    """Wrap a batch, a data set or a loader. `batch_size` is the most for data that come with no loader."""

    def check_bytes(needed: int) -> None:
        options.check_memory(needed, "a smaller `probe_size`")

    def draw(batching: Batching, chosen_size: int | None) -> Probe:
        request = Draw(options.probe_size, options.seed, options.label_fn, origin, batching, check_bytes)
        return _draw_on_first_rank(ranks, lambda: draw_probe(data, request, batch_size, chosen_size))

    largest = largest_free_batch(data, batch_size, options.probe_size)
    return ProbeData(
        draw,
        origin,
        split,
        can_rebatch=not is_iterable_only(data),
        largest_batch=largest,
        open=lambda: open_source(data, options.seed, batch_size),
        resized=lambda size: given_data(data, replace(options, probe_size=size), ranks, origin, split, batch_size),
    )


def copied_data(batches: Sequence[Batch], size: int, ranks: Ranks, origin: str, split: str) -> ProbeData:
    """Wrap the batches that the first rank copied on their way to the model. The first `size` samples count."""

    def draw(*_: Any) -> Probe:
        starts = accumulate((batch.count for batch in batches), initial=0)
        needed = [batch for batch, start in zip(batches, starts, strict=False) if start < size]
        return _draw_on_first_rank(ranks, lambda: Probe.of(needed, size, origin))

    return ProbeData(
        draw, origin, split, copies=batches, resized=lambda fewer: copied_data(batches, fewer, ranks, origin, split)
    )
