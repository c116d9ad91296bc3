"""Rules on what the layers put out."""

import math
from collections.abc import Collection
from itertools import pairwise

from lightning_geom._errors import counted
from lightning_geom.findings import requirements
from lightning_geom.findings.data import badly_scaled_entrance
from lightning_geom.findings.finding import Evidence, Symptom, is_measured, rule
from lightning_geom.findings.scores import typical_change
from lightning_geom.measurement.readings import gain, has_constant_input, layers, radius, ratio, skill, value
from lightning_geom.measurement.snapshot import Snapshot

_CAUSES = (
    *("input_scale", "data_mismatch", "target_scale", "wrong_loss_input", "unshuffled"),
    *("bad_targets", "stale_gradients", "learning_rate", "loss_outweighed", "train_eval_gap", "bottleneck"),
    "labels_uninformative",
)
_ORIGINS = {
    "batch": "The batch of this step held NaN or infinity, and so did its loss. Check the data, and how they are "
    "prepared.",
    "loss": "The loss of this step was NaN or infinite, though the weights were not. Check any logarithm, root or "
    "division in the model and its loss, and 16-bit overflow.",
    "gradients": "The loss of this step was finite, but its update put NaN or infinity into the weights. Check for a "
    "root, a power or a logarithm whose gradient is infinite at 0, also behind a mask.",
    "epsilon": "The loss of this step was finite, but its update put NaN or infinity into the weights. In their "
    "precision the optimiser's `eps` is 0, so it divides by 0. Keep the weights in float32, or raise `eps` to 1e-4.",
}
# Some networks start with zeros on purpose, and need a few updates.
_FIRST_STEPS = 5

_LARGE_UPDATE = 0.15  # Of the weights' norm.
DEAD_SHARE = 0.8
_LEAST_GAIN, _MOST_GAIN, _MOST_CHANGE = 1e-4, 1e4, 300
_ONE_DIRECTION, _CONE = 1.3, 0.995
_PLATEAU_STEPS = 100
_FEW_CLASSES = 0.3  # As the accuracy of chance.


def _settled_layers(run: Evidence) -> list[str]:
    """Behind lagging BatchNorm statistics, a healthy network looks dead in evaluation mode."""
    return [
        layer for layer in layers(run.now) if layer not in run.now.lagging and not has_constant_input(run.now, layer)
    ]


def _has_trained(run: Evidence) -> bool:
    return run.now.step - run.start.step >= _FIRST_STEPS


def _advice(run: Evidence, otherwise: str) -> str:
    """Return advice on the learning rate if the updates were large for the weights, and else `otherwise`."""
    changes = [0, *map(typical_change, run.history[1:])]
    for (before, then), (after, now) in reversed([*pairwise(zip(run.history, changes, strict=True))]):
        # Updates that point in no common direction add up with the root of their number.
        if now - then > _LARGE_UPDATE * math.sqrt(after.step - before.step):
            rate = f" from {after.learning_rate:.3g}" if after.learning_rate > 0 else ""
            return (
                f"By step {after.step} the weights had typically moved by {now:.2g} times their norm. Lower the "
                f"learning rate{rate}, unless the loss is far too large."
            )
    return otherwise


def _leaves_its_block(run: Evidence, found: Collection[str]) -> bool:
    """A gate inside a block, as in squeeze-and-excitation, is nearly constant by design."""
    return any(layer not in run.now.inner for layer in found)


def _can_see_nan(run: Evidence) -> str | None:
    lacking = is_measured(run) or requirements.quantities("rms", "mean_width")(run)
    return lacking if requirements.watched_steps(run) else None


@rule("bad_targets", spreads=True, needs=[_can_see_nan], reads_snapshots=False)
def non_finite(run: Evidence) -> Symptom | None:
    """Look for NaN or infinity in the batch, the layers, the loss or the gradients."""
    in_layers = None if is_measured(run) else _non_finite_layers(run)
    found = run.steps.non_finite
    if not found or (in_layers and run.now.step < found["step"]):
        return in_layers
    is_epsilon = found["origin"] == "gradients" and any(group.get("loses_epsilon") for group in run.steps.groups)
    text = _ORIGINS["epsilon" if is_epsilon else found["origin"]]
    return Symptom(in_layers.layers if in_layers else [], text, step=found["step"])


def _non_finite_layers(run: Evidence) -> Symptom | None:
    rows = run.now.scalars.items()
    found = [layer for layer, row in rows if any(math.isnan(row.get(name, 0)) for name in ("rms", "mean_width"))]
    training = run.training.inputs if run.training else {}
    if spoilt := [layer for layer, moments in training.items() if not math.isfinite(moments["mean"])]:
        return Symptom(
            spoilt, "The first training batches hold NaN or infinity. Check the data, and how they are prepared."
        )
    if not found:
        return None
    if found[0] in run.start.inputs:
        return Symptom(
            found, "NaN or infinity is already in the input. Check the data, and any division in preparing them."
        )
    return Symptom(
        found,
        f"NaN or infinity has reached {counted(len(found), 'measured layer')}. One update with such a loss spreads it "
        "to all weights, so it may have begun elsewhere. "
        + _advice(run, "Check the training data, any division, root or logarithm, and 16-bit overflow."),
    )


def _own_scaling(start: Snapshot) -> float:
    """What the model does to a lone input before its first weights, such as dividing by 255."""
    if len(start.inputs) != 1 or len(start.entrances) != 1:
        return 1.0
    (given,), (entering,) = start.inputs.values(), start.entrances.values()
    return ratio(entering["std"], given["std"])


def _scale_symptom(run: Evidence, layer: str) -> str | None:
    now = ratio(gain(run.now, layer), _own_scaling(run.start))
    change = ratio(radius(run.now, layer), radius(run.start, layer))
    if now > _MOST_GAIN or (0 < now < _LEAST_GAIN and _has_trained(run)):
        return f"Distances between samples are {now:.2g} times those at the input"
    # Growing from a small start, or shrinking from a large one, is what training should do.
    if (change > _MOST_CHANGE and now > _MOST_CHANGE) or (0 < change < 1 / _MOST_CHANGE and now < 1 / _MOST_CHANGE):
        return f"Distances between samples are {change:.2g} times what they were at step {run.start.step}"
    return None


@rule(*_CAUSES, spreads=True, needs=[requirements.quantities("mean_width")])
def scale(run: Evidence) -> Symptom | None:
    """Look for activations that explode or vanish."""
    found = {layer: text for layer in _settled_layers(run) if (text := _scale_symptom(run, layer))}
    if not _leaves_its_block(run, found):
        return None
    advice = _advice(run, "Check the initialisation, weight decay, and whether a normalisation is missing.")
    return Symptom(list(found), f"{next(iter(found.values()))}. {advice}")


def _is_dead(snapshot: Snapshot, layer: str) -> bool:
    return value(snapshot, layer, "dead_units") >= DEAD_SHARE


def _can_judge_units(run: Evidence) -> str | None:
    """A new network may start with zeros on purpose. If its inputs look wrong, the training data tell the cause."""
    is_plain_start = bool(run.start.weights) and not run.start.zeroed and badly_scaled_entrance(run.start) is None
    return None if is_plain_start else requirements.steps(_FIRST_STEPS)(run)


def _dead_symptom(run: Evidence, found: list[str]) -> Symptom:
    now, start = (value(snapshot, found[0], "dead_units") for snapshot in (run.now, run.start))
    advice = "Check the initialisation of the weights that lead into this layer."
    if not start >= DEAD_SHARE:
        advice = _advice(run, "Check the size of the loss, and the biases and weights that lead into this layer.")
    earlier = "" if run.now is run.start else f", against {start:.0%} at step {run.start.step}"
    return Symptom(
        found,
        f"{now:.0%} of the units give the same value for every sample{earlier}. {advice}",
    )


@rule(
    *_CAUSES,
    spreads=True,
    needs=[requirements.quantities("dead_units"), requirements.enough_rows, _can_judge_units],
    is_by_layer=True,
)
def dead_units(run: Evidence) -> Symptom | None:
    """Look for a layer whose units are mostly dead or saturated."""
    found = [layer for layer in _settled_layers(run) if _is_dead(run.now, layer)]
    # Published networks come with some idle branches.
    found = [layer for layer in found if layer not in run.now.inner or value(run.start, layer, "dead_units") < 0.5]
    if not found:
        return None
    before = run.at(run.now.step - 1)
    earlier = run.at(run.now.step - _PLATEAU_STEPS - 1)
    has_lasted = run.now.step - earlier.step > _PLATEAU_STEPS and any(_is_dead(earlier, layer) for layer in found)
    new = [layer for layer in found if has_lasted and not _is_dead(before, layer)]
    return _dead_symptom(run, found)._replace(addition=_dead_symptom(run, new) if new else None)


def _cosine(snapshot: Snapshot, layer: str) -> float:
    """Means over many tokens are alike in any network, so for those it is the tokens that count."""
    return snapshot.token_cosines.get(layer, value(snapshot, layer, "mean_cosine"))


def _is_cone(run: Evidence, snapshot: Snapshot, layer: str) -> bool:
    cosine, now, start = _cosine(snapshot, layer), skill(snapshot, layer), skill(run.start, layer)
    if "knn_r2" in snapshot.scalars.get(layer, {}):  # A regression's features hold the mean of its targets.
        return False
    has_learned = now.share > start.share + 2 * now.error
    return cosine > _CONE and 1 - cosine < (1 - _cosine(run.start, layer)) / 10 and not has_learned


def _is_line(run: Evidence, snapshot: Snapshot, layer: str) -> bool:
    """A head with one or two outputs needs one direction, and training then discards the others."""
    now, start = skill(snapshot, layer), skill(run.start, layer)
    needs_few = "knn_r2" in snapshot.scalars.get(layer, {}) or snapshot.chance > _FEW_CLASSES
    keeps_its_classes = now.share > max(4 * now.error, start.share - 2 * now.error)
    if needs_few or keeps_its_classes or snapshot.token_cosines.get(layer, 1) < 0.9:
        return False
    size = value(snapshot, layer, "participation_ratio")
    return size < _ONE_DIRECTION and value(run.start, layer, "participation_ratio") > 2 * size


def _collapse_symptom(run: Evidence, before: Snapshot, layer: str) -> str | None:
    """It must last and not recede, since many networks pass through a narrow cone as they learn the mean target."""
    if radius(run.now, layer) == 0:
        return "Every sample gives the same output"
    both, since = (before, run.now), f"at step {run.start.step}"
    cosine, size = _cosine(run.now, layer), value(run.now, layer, "participation_ratio")
    if all(_is_cone(run, each, layer) for each in both) and 1 - cosine < 1.2 * (1 - _cosine(before, layer)) + 1e-4:
        rows = "tokens" if layer in run.now.token_cosines else run.now.points
        return (
            f"All {rows} point one way: their mean cosine is {cosine:.4f}, from {_cosine(run.start, layer):.3f} {since}"
        )
    if all(_is_line(run, each, layer) for each in both):
        numbers = (
            f"participation_ratio is {size:.2f}, from {value(run.start, layer, 'participation_ratio'):.1f} {since}"
        )
        return f"Samples differ in one direction only: {numbers}"
    return None


@rule(
    *_CAUSES,
    "mixed_samples",
    spreads=True,
    needs=[
        requirements.quantities("mean_width", "mean_cosine", "participation_ratio"),
        requirements.enough_rows,
        requirements.steps(_FIRST_STEPS),
    ],
)
def collapse(run: Evidence) -> Symptom | None:
    """Look for a layer that gives all samples nearly the same output."""
    # With many measurements, the one just before would say little about whether it lasts.
    before = run.at(run.now.step - max(_PLATEAU_STEPS, (run.now.step - run.start.step) // 4))
    # A model of two views collapses at its output first.
    candidates = [*_settled_layers(run), *(() if run.now.lagging else run.now.output_geometry)]
    found = {layer: text for layer in candidates if (text := _collapse_symptom(run, before, layer))}
    if not _leaves_its_block(run, found):
        return None
    advice = _advice(run, "Check whether the loss is stuck, or is content with a constant output.")
    return Symptom(list(found), f"{next(iter(found.values()))}. {advice}")
