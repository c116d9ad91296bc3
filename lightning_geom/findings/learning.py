"""Rules on what training does, or fails to do."""

import math
from collections.abc import Sequence

from lightning_geom._errors import counted, listed
from lightning_geom.findings import requirements
from lightning_geom.findings.finding import Evidence, Symptom, is_measured, rule
from lightning_geom.measurement.readings import is_training_probe, layers, skill
from lightning_geom.measurement.snapshot import Snapshot

# Behind a layer that starts at zero, the first updates have no gradient.
_STILL_STEPS = 10
# Mixed precision skips its first updates altogether, until it has found its scale.
_SKIPPED_STEPS = 30
_MOST_GAP = 0.2
_MOST_LOSS = 0.15


def _waiting_steps(run: Evidence) -> int:
    return _STILL_STEPS if run.now.moved else _SKIPPED_STEPS


def _trains_nothing(run: Evidence) -> bool:
    return run.steps.optimizers > 0 and not any(group["weights"] for group in run.steps.groups)


def _can_judge_weights(run: Evidence) -> str | None:
    if _trains_nothing(run):
        return None
    if lacking := is_measured(run):
        return lacking
    if run.now.observations.get("unowned"):
        return None
    if not run.now.moved and not run.now.still:
        return "needs trainable weights, and under FSDP `use_orig_params=True`"
    return requirements.steps(_waiting_steps(run))(run)


# A recipe may hold weights still for its first epoch.
@rule(
    "non_finite",
    "scale",
    "dead_units",
    "collapse",
    "input_scale",
    "bad_targets",
    needs=[_can_judge_weights],
    is_withdrawn=True,
    reads_snapshots=False,
)
def not_learning(run: Evidence) -> Symptom | None:
    """Look for weights that should train and do not change."""
    if _trains_nothing(run):
        return Symptom(
            [],
            "The optimiser has no weight that requires gradients, so nothing is trained. Unfreeze what is meant to "
            "learn. PEFT loads an adapter frozen, unless it is given `is_trainable=True`.",
        )
    if unowned := list(run.now.observations.get("unowned", ())):
        return Symptom(
            unowned,
            f"The pass uses the weights of {listed(unowned)}, which the model does not register, so they are neither "
            "trained nor saved. Build layers in `__init__`, and keep them in an `nn.ModuleList` or `nn.ModuleDict`. If "
            "they are meant to be frozen, set requires_grad to False.",
        )
    steps = _waiting_steps(run)
    # A layer that was unfrozen since then has not had its turn.
    found = [layer for layer in run.now.still if layer in run.at(run.now.step - steps).still]
    if not found:
        return None
    others, advice = "nor have any others", "Check that the optimiser has these weights, and steps with gradients."
    if not run.now.moved and run.steps.blocks and not any(block["loss"] for block in run.steps.blocks):
        text = f"The loss has been exactly 0 at every step, and no weight has changed since step {run.start.step}."
        return Symptom(
            found, f"{text} Check for a softmax over one class, and for a mask or a guard that zeroes it all."
        )
    if run.now.moved:
        others = f"unlike those of {counted(run.now.moved, 'other layer')}"
        advice = "Check that the optimiser has them and that nothing detaches their output."
    return Symptom(
        found,
        f"The weights of {listed(found)} require gradients, but have not changed since step {run.start.step}, "
        f"{others}. {advice} If they are meant to be frozen, set requires_grad to False.",
    )


def _training_and_held_out(run: Evidence) -> tuple[Sequence[Snapshot], Sequence[Snapshot]]:
    """Return the histories of a probe of training data and of one of held-out data. One that is missing is empty."""
    probes = {name: history for name, history in {"": run.history, **run.probes}.items() if history}
    train = next((history for name, history in probes.items() if is_training_probe(name, history[0].split)), ())
    others = {name: history for name, history in probes.items() if history is not train}
    return train, next(
        (history for name, history in others.items() if not name or history[0].split == "validation"), ()
    )


def _has_both_probes(run: Evidence) -> str | None:
    train, held_out = _training_and_held_out(run)
    if train and not held_out:
        return "needs validation data"
    return None if train else 'needs the monitor\'s option `extra_probes={"train": "train"}`'


_NEIGHBOURS = (requirements.labels, requirements.quantities("knn_accuracy", "knn_r2"))


@rule("labels_uninformative", "data_mismatch", needs=[_has_both_probes, *_NEIGHBOURS])
def overfitting(run: Evidence) -> Symptom | None:
    """Look for a layer that fits the training data much better than held-out data."""
    train, held_out = _training_and_held_out(run)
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


def _other_tasks(run: Evidence) -> dict[str, Sequence[Snapshot]]:
    return {
        name: history
        for name, history in run.probes.items()
        if len(history) > 1 and not is_training_probe(name, history[0].split)
    }


def _has_other_task(run: Evidence) -> str | None:
    skills = [skill(history[-1], history[-1].features_layer).share for history in _other_tasks(run).values()]
    return None if any(map(math.isfinite, skills)) else "needs labelled data of an earlier task in `extra_probes`"


@rule("non_finite", "scale", "dead_units", "collapse", needs=[_has_other_task])
def forgetting(run: Evidence) -> Symptom | None:
    """Look for an earlier task that the features no longer serve."""
    for name, history in _other_tasks(run).items():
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
