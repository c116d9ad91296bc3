"""All the probes of a monitor during one run of a Trainer, measured at the same steps."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_geom.callbacks.schedule import Moment, Schedule, Watchers, ends_epoch
from lightning_geom.callbacks.tracked import TrackedProbe


@dataclass
class Probes:
    """The main probe comes first."""

    tracked: list[TrackedProbe]
    schedule: Schedule
    watchers: Watchers
    moment: Moment

    def begin(self) -> None:
        for probe in self.tracked:
            if not probe.state.history:
                probe.request(self.moment)

    def offer(self, batch: Any, split: str) -> None:
        for probe in self.tracked:
            probe.offer(batch, split)

    def close(self, split: str | None) -> None:
        for probe in self.tracked:
            probe.close(split)

    def catch_up(self) -> None:
        for probe in self.tracked:
            probe.catch_up()

    def measure_now(self) -> None:
        """For whoever watches a key. A probe that is still being copied from training closes early."""
        self.close("train")
        for probe in self.tracked:
            probe.request(self.moment, may_wait=False)

    def _tick(self, epoch_ends: bool, is_watched: bool) -> None:
        if epoch_ends:
            self.close("train")  # All the data has passed.
        is_due = self.schedule.due(self.moment, epoch_ends)
        if is_watched:
            self.measure_now()
        elif is_due:
            for probe in self.tracked:
                probe.request(self.moment, may_wait=False)
        self.catch_up()

    def after_batch(self, trainer: Trainer, batch_idx: int) -> None:
        """The epoch's measurement is taken here, ahead of validation and of any checkpoint of this step."""
        self.moment, epoch_ends = Moment.of(trainer, after_batch=True), ends_epoch(trainer, batch_idx)
        self._tick(epoch_ends, self.watchers.check_now(trainer, epoch_ends))

    def after_epoch(self) -> None:
        self._tick(epoch_ends=True, is_watched=self.watchers.by_epoch)

    def finish(self) -> None:
        self.close(None)
        self.measure_now()
