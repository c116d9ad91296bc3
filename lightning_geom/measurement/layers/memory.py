"""What computing the quantities needs in memory, beyond what `probing/memory.py` counts."""

from lightning_geom.functional._arithmetic import avoids_waits
from lightning_geom.functional._cloud import DENSE_ROWS
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.start.reference import reference_bytes
from lightning_geom.probing.memory import Needs, spare_bytes
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.reading.capture import Captured
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.samples.probe import Probe

REMEDY = "fewer `layers`, a smaller `probe_size` or `max_features`, or `pooling`"

_MOST_STACKED = 8
# How many N x N matrices of float64 are alive at once: for one layer alone, and for each layer of a stack.
_MATRICES_ALONE = 24
_MATRICES_IN_A_STACK = 14


def _row_count(options: Options, probe: Probe, plan: Plan) -> int:
    return probe.size if plan.tokens is None else options.probe_size


def snapshot_needs(options: Options, probe: Probe, plan: Plan) -> Needs:
    """Return what one snapshot needs: the rows, float64 copies of a layer and its reference, and the matrices."""
    count = _row_count(options, probe, plan)
    widths = [layer.stored_width(options.pass_sketch()) for layer in plan.layers]
    row_bytes = sum(width * layer.dtype.itemsize for width, layer in zip(widths, plan.layers, strict=True))
    work = 8 * (2 * count * max(widths) + _MATRICES_ALONE * min(count, DENSE_ROWS) ** 2)
    return Needs(count * row_bytes, work)


def tracking_needs(options: Options, probe: Probe, plan: Plan) -> Needs:
    """Return what a series of snapshots needs, which keeps the CKA reference too."""
    held, work = snapshot_needs(options, probe, plan)
    if options.needs("start"):
        widths = [layer.stored_width(options.sketch()) for layer in plan.layers]
        held += reference_bytes(_row_count(options, probe, plan), widths)
    return Needs(held, work)


def stack_size(reader: ProbeReader, options: Options, captured: Captured, count: int) -> int:
    """Return how many layers of `count` rows to compute together, or 0 to compute them one by one."""
    if count > DENSE_ROWS or not avoids_waits(captured.device):
        return 0
    if reader.has_run_out_of_memory:
        return 1
    within_limit = options.max_bytes - sum(reader.memory_needs())
    on_device = spare_bytes(reader.runtime) - snapshot_needs(options, reader.probe, reader.plan).work
    return max(1, min(_MOST_STACKED, int(min(within_limit, on_device) // (8 * _MATRICES_IN_A_STACK * count**2))))
