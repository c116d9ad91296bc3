"""Planning for a probe, and drawing it again in other batches where the model, memory or speed asks for that."""

import math
from contextlib import suppress
from dataclasses import dataclass

from lightning_geom._errors import NeedsSingleSamples, Note, is_out_of_memory
from lightning_geom.probing.data import ProbeData
from lightning_geom.probing.memory import NeedsFn, spare_bytes, total_needs, weight_bytes
from lightning_geom.probing.options import ReadingOptions
from lightning_geom.probing.planning.planner import Planned, make_plan
from lightning_geom.probing.planning.runner import TrialRunner
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.samples.probe import Batching, Probe
from lightning_geom.runtime.passes import Runtime

# The memory of a pass at which it is fastest. Past this on a CPU, tensors leave the cache, and each new one is fetched
# from the system page by page.
_FAST_CPU_BYTES = 48 * 2**20
_FAST_DEVICE_BYTES = 256 * 2**20
_FEWEST_SAMPLES = 4

_PADDED_IMAGES = (
    "The images of a batch differ in size, so a model that pads them gives rows that depend on the batch. "
    "A `probe` that can be indexed is run one image at a time, which avoids this"
)


@dataclass(frozen=True)
class BatchingSearch:
    """`most_samples` limits the batch size after running out of memory."""

    runtime: Runtime
    data: ProbeData
    options: ReadingOptions
    needs: NeedsFn
    most_samples: float = math.inf

    def _can_rebatch(self, probe: Probe) -> bool:
        return self.data.can_rebatch and len(probe.trials) > 1

    def _device_bytes(self) -> float:
        return min(self.runtime.ranks.gather(spare_bytes(self.runtime)))

    def _draw(self, batching: Batching, size: int | None) -> Probe:
        with self.runtime.ranks.together():  # In a scan, each rank reads for itself.
            return self.data.draw(batching, size)

    def _plan(self, probe: Probe, with_extra_blocks: bool) -> tuple[Probe, Planned]:
        with self.runtime.ranks.together():
            runner = TrialRunner(self.runtime, probe, min(self.options.max_bytes, self._device_bytes()))
            return probe, make_plan(runner, self.options, self.data.split, with_extra_blocks)

    def _rebatched(self, probe: Probe, batching: Batching, with_extra_blocks: bool) -> tuple[Probe, Planned] | None:
        if self._can_rebatch(probe):
            with suppress(Exception):  # The first outcome is the one to report.
                return self._plan(self._draw(batching, None), with_extra_blocks)
        return None

    def _working_plan(self, probe: Probe, with_extra_blocks: bool) -> tuple[Probe, Planned]:
        """Plan with small batches, and if that fails with single samples or with the loader's own batch size."""
        try:
            _, planned = self._plan(probe, with_extra_blocks)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            needs_single = isinstance(error, NeedsSingleSamples) or probe.has_image_lists
            if (other := self._rebatched(probe, "single" if needs_single else "full", with_extra_blocks)) is None:
                raise
            return other
        if planned.step_fails or planned.loses_order:
            other = self._rebatched(probe, "single" if planned.loses_order else "full", with_extra_blocks)
            if other is not None and not other[1].step_fails:
                return other
        return probe, planned

    def _fitting_samples(self, probe: Probe, plan: Plan) -> int:
        """Return how many samples of a batch fit in memory. It is 0 or less if nothing does."""
        if probe.has_images_of_mixed_sizes:  # A detector pads each image to the largest of its batch.
            return 1
        # The probe lies in host memory, so it counts against the limit and not against the device.
        usable = min(self.options.max_bytes, self._device_bytes() + probe.bytes)
        room = self.runtime.ranks.broadcast(usable - total_needs(self.runtime.model, probe, plan, self.needs).held)
        fitting = int(room // plan.sample_bytes)
        return fitting if self.most_samples == math.inf else int(max(1, min(fitting, self.most_samples)))

    def _better_size(self, probe: Probe, plan: Plan) -> int | None:
        """Return another batch size, if the batches do not fit in memory or are much too large or small to be fast."""
        present = max(probe.counts)
        fitting = self._fitting_samples(probe, plan)
        if self.data.largest_batch is None or plan.depends_on_batches:
            return fitting if 0 < fitting < present else None
        if self.runtime.device.type == "cpu":
            fastest = max(_FEWEST_SAMPLES, _FAST_CPU_BYTES // plan.sample_bytes)
        else:
            fastest = max(present, _FAST_DEVICE_BYTES // plan.sample_bytes)
        # The estimate for a new BatchNorm depends on the batches, and must not depend on the number of ranks.
        per_rank = probe.size if plan.batch_norms else math.ceil(probe.size / self.runtime.ranks.world_size)
        size = min(fastest, fitting, self.data.largest_batch, max(per_rank, _FEWEST_SAMPLES))
        is_worth_a_draw = fitting < present or not present / 2 < size < 2 * present
        return size if size > 0 and is_worth_a_draw else None

    def plan(self, probe: Probe) -> tuple[Probe, Plan, list[Note]]:
        """Return the probe that the plan is for, with the same samples, and then the plan and its warnings."""
        model = self.runtime.model
        probe, planned = self._working_plan(probe, with_extra_blocks=True)
        needed = sum(total_needs(model, probe, planned.plan, self.needs)) + weight_bytes(model)
        if planned.has_extra_blocks and self.runtime.ranks.broadcast(needed > self.options.max_bytes):
            probe, planned = self._working_plan(probe, with_extra_blocks=False)
        if self._can_rebatch(probe) and (size := self._better_size(probe, planned.plan)) is not None:
            probe = self._draw("even", size)
        is_padded = probe.has_images_of_mixed_sizes and max(probe.counts) > 1
        return probe, planned.plan, [*planned.notes, Note(_PADDED_IMAGES)] if is_padded else planned.notes
