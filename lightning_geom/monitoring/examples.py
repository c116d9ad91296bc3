"""Reading the probe's worst mistakes again, so that the report can show them."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any

from lightning_geom.auditing.showing import shown_samples
from lightning_geom.measurement.readings import confused_rows, hardest_rows
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.samples.sources import BatchSource, Source
from lightning_geom.storage.audit import Example, ProbeExamples


def probe_examples(reader: ProbeReader, snapshot: Snapshot, text_of: Callable[[Any], str | None]) -> ProbeExamples:
    """Return the picture or text and the file of the hardest and the confused samples. Only the first rank has them.

    Args:
        text_of: Gives the text of a batch of one sample, if it holds tokens that can be decoded.
    """
    rows = list(dict.fromkeys(chain(hardest_rows(snapshot), *confused_rows(snapshot).values())))
    probe = reader.drawn_probe
    assert probe is not None
    indices = [snapshot.by_sample["indices"][row] for row in rows]
    examples: list[Example] = []
    if rows and snapshot.by_sample["is_indexed"] and reader.data.open is not None:
        own = {str(index): index for index in probe.indices}
        examples = shown_samples(reader.data.open(), [own[index] for index in indices], text_of=text_of)
    else:
        starts = list(accumulate(probe.counts, initial=0))
        for position in map(int, indices):
            number = bisect_right(starts, position) - 1
            source: Source = BatchSource(probe.batches[number].load(), 1)
            examples += shown_samples(source, [position - starts[number]], text_of=text_of)
    return ProbeExamples(snapshot.step, dict(zip(rows, examples, strict=True)))
