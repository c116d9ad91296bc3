"""What reading a probe needs in memory, as counted against `max_memory_gib`."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from torch import nn

from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.runtime.devices import free_bytes
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.state.guard import is_copied
from lightning_geom.runtime.state.tensors import local_part

# Of a device's free memory. The rest is for fragmentation and for the work space of kernels.
_USABLE_FRACTION = 0.8


class Needs(NamedTuple):
    """Bytes that are `held` throughout, such as the rows, and bytes for the `work` that follows the pass."""

    held: int
    work: int


# Gives what the code that uses the rows needs.
NeedsFn = Callable[[Probe, Plan], Needs]


def total_needs(model: nn.Module, probe: Probe, plan: Plan, client: NeedsFn) -> Needs:
    """Add the probe, the copies of small buffers and the pass itself to what the `client` needs."""
    own = client(probe, plan)
    buffers = sum(buffer.nbytes for buffer in model.buffers() if is_copied(buffer))
    return Needs(probe.bytes + buffers + own.held, max(own.work, max(probe.counts) * plan.sample_bytes))


def weight_bytes(model: nn.Module) -> int:
    """Return the size of the parameters and buffers that this rank holds."""
    tensors = [tensor for tensor in chain(model.parameters(), model.buffers()) if not nn.parameter.is_lazy(tensor)]
    return sum(local_part(tensor).nbytes for tensor in tensors)


def spare_bytes(runtime: Runtime) -> float:
    """Return how much of this rank's device we may use."""
    return _USABLE_FRACTION * free_bytes(runtime.device)
