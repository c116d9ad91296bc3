"""Telling the user what changes when a run continues with other options."""

from lightning_geom._errors import Note, listed
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._registry import REGISTRY

_EFFECTS = {
    "reference": "the ratios, differences, distortions and `scale` change",
    "pooling": "every curve of a pooled layer changes",
    "points": "every curve changes",
    "max_features": "every curve of a sketched layer changes",
    "forward_fn": "any curve may change",
    "mask_fn": "every curve of a padded layer may change",
    "label_fn": "the class quantities may change",
}


def settings_of(options: Options) -> dict[str, str]:
    """Return the options that decide what a curve means. Of a function, only its presence counts."""
    values = {name: getattr(options, name) for name in _EFFECTS} | {"pooling": options.pooling or "auto"}
    return {name: "a function" if callable(value) else repr(value) for name, value in values.items()}


def _quantities(snapshot: Snapshot) -> list[str]:
    return list(dict.fromkeys(name for row in snapshot.scalars.values() for name in row))


def _is_default(name: str) -> bool:
    return name in REGISTRY and REGISTRY[name].default


def _is_costly(name: str) -> bool:
    return name in REGISTRY and REGISTRY[name].is_costly


def changed_curves(before: Snapshot, now: Snapshot, earlier: dict[str, str], settings: dict[str, str]) -> list[Note]:
    """Return a warning if the curves change between two snapshots. The first had the `earlier` settings."""
    changes = [
        f"`{name}` was {earlier[name]} and is {settings[name]}, so {effect}"
        for name, effect in _EFFECTS.items()
        if earlier.get(name, settings[name]) != settings[name]
    ]
    quantities = _quantities(now)
    if "points" not in earlier:  # The first release had fewer default quantities, which is no change of options.
        quantities = [name for name in quantities if name in _quantities(before) or not _is_default(name)]
    if not before.observations:  # Nor did the second have the linear fits.
        quantities = [name for name in quantities if name in _quantities(before) or not _is_costly(name)]
    for old, new in ((list(before.scalars), list(now.scalars)), (_quantities(before), quantities)):
        if ended := [name for name in old if name not in new]:
            changes.append(f"the curves of {listed(ended)} end")
        if begun := [name for name in new if name not in old]:
            is_compared = "cka_to_start" in _quantities(now) and (begun[0] in now.scalars or "cka_to_start" in begun)
            changes.append(
                f"the curves of {listed(begun)} begin" + (", with this step as their start" if is_compared else "")
            )
    return [Note(f"The run continues with other options. At step {now.step}, {'; '.join(changes)}")] if changes else []
