"""What a tracker remembers of one probe, and which of its curves change when a run continues with other options."""

import uuid
from dataclasses import dataclass, field

from lightning_geom._errors import Note, listed
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.start.reference import CkaReference
from lightning_geom.measurement.weights import ModuleWeights
from lightning_geom.runtime.batches import Batch, is_plain

_EFFECTS = {
    "reference": "the ratios, differences, distortions and `scale` change",
    "pooling": "every curve of a pooled layer changes",
    "points": "every curve changes",
    "max_features": "every curve of a sketched layer changes",
    "forward_fn": "any curve may change",
    "mask_fn": "every curve of a padded layer may change",
    "label_fn": "the class quantities may change",
}


@dataclass
class State:
    """The measurements of one probe. Only `ProbeTracker` adds to them.

    Attributes:
        probe_identity: Tells whether a resumed run has the same samples.
        settings: The options under which the history was measured.
        later_defaults: The quantities that have become default ones since the history was measured.
        description: What was measured.
        copies: A probe that was copied from training, and cannot be drawn again.
        copies_folder: Where that probe is stored.
        unmoved: By module, the checksum of weights that are still as they were at first.
        first_weights: By module, a sample of the weights at the first measurement.
        compressed: The snapshots as the last checkpoint held them, so that the next need not compress them again.
    """

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    history: list[Snapshot] = field(default_factory=list)
    baseline: Snapshot | None = None
    cka: CkaReference = field(default_factory=CkaReference)
    probe_identity: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    later_defaults: frozenset[str] = frozenset()
    description: str = ""
    copies: list[Batch] = field(default_factory=list)
    copies_folder: str = ""
    unmoved: dict[str, int] | None = None
    first_weights: dict[str, ModuleWeights] = field(default_factory=dict)
    compressed: dict[tuple[int, bool], bytes] = field(default_factory=dict)

    @property
    def storable_copies(self) -> list[Batch]:
        """The copied batches, if they have been measured and can be loaded with `weights_only=True`."""
        return self.copies if self.history and is_plain([batch.data for batch in self.copies]) else []


def settings_of(options: Options) -> dict[str, str]:
    """Return the options that decide what a curve means. Of a function, only its presence counts."""
    values = {name: getattr(options, name) for name in _EFFECTS} | {"pooling": options.pooling or "auto"}
    return {name: "a function" if callable(value) else repr(value) for name, value in values.items()}


def _quantities(snapshot: Snapshot) -> list[str]:
    return list(dict.fromkeys(name for row in snapshot.scalars.values() for name in row))


def changed_curves(state: State, now: Snapshot, options: Options) -> list[Note]:
    """Return a warning if the curves change between the last snapshot of `state` and `now`."""
    before, earlier, settings = state.history[-1], state.settings, settings_of(options)
    changes = [
        f"`{name}` was {earlier[name]} and is {settings[name]}, so {effect}"
        for name, effect in _EFFECTS.items()
        if earlier.get(name, settings[name]) != settings[name]
    ]
    quantities = [name for name in _quantities(now) if name in _quantities(before) or name not in state.later_defaults]
    for old, new in ((list(before.scalars), list(now.scalars)), (_quantities(before), quantities)):
        if ended := [name for name in old if name not in new]:
            changes.append(f"the curves of {listed(ended)} end")
        if begun := [name for name in new if name not in old]:
            is_compared = "cka_to_start" in _quantities(now) and (begun[0] in now.scalars or "cka_to_start" in begun)
            changes.append(
                f"the curves of {listed(begun)} begin" + (", with this step as their start" if is_compared else "")
            )
    return [Note(f"The run continues with other options. At step {now.step}, {'; '.join(changes)}")] if changes else []
