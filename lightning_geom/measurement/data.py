"""Where a tracker's samples come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_geom.measurement.options import Options
from lightning_geom.probing.ranks.group import Ranks
from lightning_geom.probing.samples.probe import Batching, Probe, draw_probe
from lightning_geom.probing.samples.sources import is_stream


@dataclass(frozen=True)
class Data:
    """`draw(batching)` gives the probe on every rank. If `can_rebatch`, it may be called again."""

    draw: Callable[[Batching], Probe]
    origin: str
    split: str | None = None
    can_rebatch: bool = False


def on_first_rank(ranks: Ranks, draw: Callable[[], Probe]) -> Probe:
    """The first rank's probe. The others get their batches once it is known which they need."""
    with ranks.together():
        if ranks.world_size == 1:
            return draw()
        own = draw() if ranks.rank == 0 else None
        outline = ranks.broadcast(own and own.outline())
    return own or outline  # type: ignore[return-value]


def drawn_from(data: Any, options: Options, ranks: Ranks, origin: str, split: str | None = None) -> Data:
    def draw(batching: Batching) -> Probe:
        size, seed = options.probe_size, options.seed
        return on_first_rank(ranks, lambda: draw_probe(data, size, seed, options.label_fn, origin, batching))

    return Data(draw, origin, split, can_rebatch=not is_stream(data))
