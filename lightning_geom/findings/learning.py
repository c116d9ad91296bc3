"""Rules on what training does, or fails to do."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_geom._errors import counted, listed
from lightning_geom.findings.finding import Evidence, Symptom, rule
from lightning_geom.findings.readings import layers, skill

if TYPE_CHECKING:
    from lightning_geom.measurement.snapshot import Snapshot

# Behind a layer that starts at zero, the first updates have no gradient.
_STILL_STEPS = 10
# Mixed precision skips its first updates altogether, until it has found its scale.
_SKIPPED_STEPS = 30
_MOST_GAP = 0.2
_MOST_LOSS = 0.15


@rule("non_finite", "scale", "dead_units", "collapse", "input_scale")
def not_learning(run: Evidence) -> Symptom | None:
    steps = _STILL_STEPS if run.now.moved else _SKIPPED_STEPS
    if run.now.step - run.start.step < steps:
        return None
    # A layer that was unfrozen since then has not had its turn.
    found = [layer for layer in run.now.still if layer in run.at(run.now.step - steps).still]
    if not found:
        return None
    others, advice = "nor have any others", "Check that the optimiser has these weights, and steps with gradients."
    if run.now.moved:
        others = f"unlike those of {counted(run.now.moved, 'other layer')}"
        advice = "Check that the optimiser has them and that nothing detaches their output."
    return Symptom(
        found,
        f"The weights of {listed(found)} require gradients, but have not changed since step {run.start.step}, "
        f"{others}. {advice} If they are meant to be frozen, set requires_grad to False.",
    )


def _is_training(name: str, history: Sequence["Snapshot"]) -> bool:
    return history[0].split == "train" or (not history[0].split and name.startswith("train"))


@rule("labels_uninformative", "data_mismatch")
def overfitting(run: Evidence) -> Symptom | None:
    probes = {name: history for name, history in {"": run.history, **run.probes}.items() if history}
    train = next((history for name, history in probes.items() if _is_training(name, history)), None)
    held_out = next(
        (h for name, h in probes.items() if h is not train and (not name or h[0].split == "validation")), None
    )
    if train is None or held_out is None:
        return None
    found = []
    for layer in layers(held_out[-1]):
        (own, other), (own_start, other_start) = ([skill(h[k], layer) for h in (train, held_out)] for k in (-1, 0))
        # Probes of different sizes start apart.
        gap, first_gap = own.share - other.share, own_start.share - other_start.share
        if gap > max(_MOST_GAP / 2, 4 * own.error, 4 * other.error) and gap - first_gap > _MOST_GAP:
            found.append(layer)
    if not found:
        return None
    return Symptom(
        found,
        f"From here on, training samples are sorted by their labels ({skill(train[-1], found[0]).text}) and held-out "
        f"ones far less ({skill(held_out[-1], found[0]).text}). Check the validation loss, and consider more data, "
        "augmentation or an earlier checkpoint.",
    )


@rule("non_finite", "scale", "dead_units", "collapse")
def forgetting(run: Evidence) -> Symptom | None:
    for name, history in run.probes.items():
        if len(history) < 2 or _is_training(name, history):
            continue
        skills = {layer: (skill(history[0], layer), skill(history[-1], layer)) for layer in layers(history[-1])}
        noise = 2 / history[-1].samples ** 0.5
        found = [
            layer
            for layer, (start, now) in skills.items()
            if start.share - now.share > max(_MOST_LOSS * start.share, noise + 2 * start.error)
        ]
        if found:
            start, now = skills[found[0]]
            return Symptom(
                found,
                f"The probe {name!r} is losing its classes: from {start.text} at step {history[0].step} to {now.text}. "
                "If that task still matters, check the learning rate, or mix its data into training.",
            )
    return None
