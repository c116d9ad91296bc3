"""Each rule on hand-made records, beside their look-alike, and how the review turns symptoms into findings."""

import math
from copy import deepcopy

import pytest

from lightning_geom import Snapshot
from lightning_geom.findings.finding import RULES, Evidence
from lightning_geom.findings.review import PASSED, Review
from lightning_geom.training.record import StepRecord

MOMENTS = {"mean": 0.0, "std": 1.0, "bulk": 1.0, "largest": 4.0}
LAYER = {
    "rms": 1.0,
    "mean_width": 4.0,
    "mean_width_normalized": 4.0,
    "dead_units": 0.1,
    "mean_cosine": 0.5,
    "participation_ratio": 8.0,
    "knn_accuracy": 0.8,
    "linear_accuracy": 0.85,
}
PREDICTIONS = {"rows": 1000, "classes": 10, "balanced_accuracy": 0.85, "has_probe_labels": 1, "has_positions": 0}
ORDER = {"batch_size": 32, "classes": 10, "runs": 900, "is_sorted": 0, "step_ratio": 1}
OVERLAP = {"held_out": 1000, "copies": 0, "repeats": 0, "distance_ratio": 1}
NEIGHBOURS = {"own_accuracy": 0.8, "held_out_accuracy": 0.8, "renumbered_accuracy": 0.8}


def snapshot(step, split="validation", samples=1000):
    """A sound classifier of ten classes, with the layers `first` and `last`."""
    return Snapshot(
        step=step,
        progress=step / 1000,
        samples=samples,
        split=split,
        chance=0.1,
        features_layer="last",
        scalars={name: dict(LAYER) for name in ("input", "first", "last")},
        inputs={"input": dict(MOMENTS)},
        entrances={"fc": dict(MOMENTS)},
        moved=3 * bool(step),
        weights={"fc": {"norm": 1.0, "change": step / 2000}},
        output={"accuracy": 0.85, "trivial_accuracy": 0.1},
        predictions=dict(PREDICTIONS),
        observations={
            "loss": {},
            "mixing": {},
            "future": {},
            "dropout": {},
            "padding": {},
            "batch_norm": {"layer": "bn"},
        },
        widths={"input": 64, "first": 64, "last": 64},
    )


def sound_steps():
    sums = {"entries": 1000, "counted": 1000, "loss": 400, "sizes": [100] * 10, "hits": [85] * 10}
    term = {"name": "cross_entropy", "kind": "classes", "classes": 10, "is_weighted": False}
    return StepRecord(
        step=1000,
        last_step=1000,
        peak_rate=0.01,
        optimizers=1,
        groups=[{"optimizer": "SGD", "weights": 100, "rate": 0.01}],
        blocks=[{"step": step, "loss": 0.4 + 40 / step, "rate": 0.01} for step in range(20, 1001, 20)],
        terms=[term | {"first": deepcopy(sums), "recent": deepcopy(sums)}],
        pulls=[0.1],
        updates=19,
    )


def sound_run():
    history, training = [snapshot(step) for step in (0, 500, 1000)], snapshot(30, "train", 1024)
    training.batches = ORDER | OVERLAP | NEIGHBOURS
    probes = {"train": [snapshot(each.step, "train") for each in history], "old task": deepcopy(history)}
    return Evidence(1000, history, probes, training, sound_steps())


def layer(name, **values):
    return lambda run: [each.scalars[name].update(values) for each in run.history[1:]]


def observed(**topics):
    return lambda run: run.now.observations.update(topics)


def batches(**facts):
    return lambda run: run.training.batches.update(facts)


def probe(name, knn_accuracy):
    return lambda run: [each.scalars["last"].update(knn_accuracy=knn_accuracy) for each in run.probes[name][1:]]


def still(*steps):
    return lambda run: [each.still.append("fc") for each in run.history if each.step in steps]


def accuracy(value):
    def change(run):
        run.now.output["accuracy"] = run.now.predictions["balanced_accuracy"] = value

    return change


def regression(target_size):
    def change(run):
        for each in run.history:
            each.output = {"r2": 0.0}
            each.predictions = {"rows": 1000, "has_probe_labels": 0, "output_size": 1, "target_size": target_size}

    return change


def both(*changes):
    return lambda run: [change(run) for change in changes]


def entrance(std):
    return lambda run: run.start.entrances["fc"].update(std=std, largest=4 * std)


def validation_input(**moments):
    return lambda run: run.start.inputs["input"].update(moments)


def steps(**fields):
    return lambda run: vars(run.steps).update(fields)


def term(part, **sums):
    return lambda run: run.steps.terms[0][part].update(sums)


def blocks(name, value_at):
    return lambda run: [block.update({name: value_at(block["step"])}) for block in run.steps.blocks]


def tokens(**sums):
    sound = {"texts": 100, "real": 900, "counted": 900, "copies": 900, "padding": 300, "counted_padding": 0}
    return steps(tokens=sound | {"empty": 0, "ends": 100, "counted_ends": 100} | sums)


def replay(balanced_accuracy):
    def change(run):
        vars(run)["replay"] = Snapshot(step=1000, predictions=PREDICTIONS | {"balanced_accuracy": balanced_accuracy})

    return change


def width(value):
    return lambda run: run.now.widths.update(last=value)


RARE = {"sizes": [940, 60]}
POOR = both(accuracy(0.3), layer("last", knn_accuracy=0.3, linear_accuracy=0.3), probe("train", 0.3))
RISEN = both(blocks("loss", lambda step: 0.5 if 100 < step < 400 else 2.3), term("recent", loss=2300))
WARM_UP = blocks("rate", lambda step: min(0.01, step / 50_000))


def at_chance(run):
    for each in (*run.history, run.training, *run.probes["train"], *run.probes["old task"]):
        for row in each.scalars.values():
            row.update(knn_accuracy=0.1, linear_accuracy=0.1)


def no_score(run):
    for each in run.history:
        each.output, each.predictions = {}, {}


def none_moved(run):
    for each in run.history:
        each.moved = 0


def moved(change):
    return lambda run: [each.weights["fc"].update(change=change) for each in run.history[1:]]


NOTHING_PREDICTS = both(at_chance, accuracy(0.1))
NOT_FITTED = term("recent", loss=2300, hits=[10] * 10)
OVERSAMPLED = {"most_copied_share": 0.8, "most_copied_originals": 40, "least_copied_share": 0, "least_copied_rows": 500}


def training_neighbours(value):
    return lambda run: run.training.scalars["input"].update(knn_accuracy=value)


def held_out_neighbours(value):
    return lambda run: run.start.scalars["input"].update(knn_accuracy=value)


# By kind: what makes the fault, what makes its healthy look-alike, the first layer, and words of the message.
CASES = {
    "non_finite": (layer("last", rms=math.nan), layer("last", knn_accuracy=math.nan), "last", "1 measured layer"),
    "scale": (layer("first", mean_width=4e5), layer("first", mean_width=400), "first", "1e+05 times"),
    "dead_units": (layer("first", dead_units=0.9), layer("first", dead_units=0.7), "first", "90% of the units"),
    "collapse": (
        layer("last", mean_cosine=0.9999),
        layer("last", mean_cosine=0.9999, knn_accuracy=0.95),
        "last",
        "0.9999",
    ),
    "not_learning": (still(0, 500, 1000), still(1000), "fc", "unlike those of 3 other layers"),
    "input_scale": (
        entrance(70),
        both(entrance(30), lambda run: run.start.observations.update(normalised={"fc": "bn"})),
        "fc",
        "deviation 70",
    ),
    "data_mismatch": (validation_input(std=3, bulk=3), validation_input(std=3), "input", "inputs 0 and 3"),
    "labels_uninformative": (
        training_neighbours(0.1),
        both(training_neighbours(0.1), held_out_neighbours(0.11)),
        "input",
        "1024 training samples",
    ),
    "unshuffled": (batches(runs=2, classes=2), batches(runs=2, classes=2, step_ratio=0.1), "input", "in 2 blocks"),
    "leak": (batches(copies=100), batches(copies=100, repeats=0.1), "input", "100 of 1000"),
    "label_mismatch": (
        batches(held_out_accuracy=0.05),
        batches(held_out_accuracy=0.05, distance_ratio=2),
        "input",
        "in 5% of cases, and in 80%",
    ),
    "overfitting": (
        both(probe("train", 1), layer("last", knn_accuracy=0.7)),
        both(probe("train", 1), layer("last", knn_accuracy=0.95)),
        "last",
        "knn_accuracy 0.70",
    ),
    "forgetting": (probe("old task", 0.4), probe("old task", 0.75), "last", "'old task'"),
    "poor_predictions": (accuracy(0.1), accuracy(0.75), "last", "a constant guess gets 0.1"),
    "target_scale": (regression(1e5), regression(10), "last", "size of 1e+05"),
    "wrong_loss_input": (
        observed(loss={"layer": "last", "output_shape": [3, 1], "target_shape": [3]}),
        observed(loss={"layer": "last", "takes": "logits", "gets": "log-probabilities"}),
        "last",
        "shape (3, 1) against targets of shape (3,)",
    ),
    "mixed_samples": (observed(mixing={"layer": "first", "side": "input"}), observed(), "first", "before this layer"),
    "sees_future": (observed(future={"layer": "last", "position": 4}), observed(), "last", "output at position 3"),
    "reads_padding": (observed(padding={"layer": "last"}), observed(), "last", "length of its batch"),
    "bad_targets": (tokens(counted_ends=0), tokens(counted_ends=0, copies=90), None, "100 of the first 100 texts"),
    "imbalance": (term("recent", **RARE, hits=[935, 3]), term("recent", **RARE, hits=[900, 40]), None, "only 5%"),
    "loss_outweighed": (both(steps(pulls=[60]), term("recent", loss=2290)), steps(pulls=[20_000]), None, "60 times"),
    "stale_gradients": (steps(stale_updates=19), steps(stale_updates=1), None, "19 of 19"),
    "learning_rate": (both(RISEN, WARM_UP), RISEN, None, "Lower the peak"),
    "train_eval_gap": (
        both(accuracy(0.2), replay(0.2)),
        both(accuracy(0.2), replay(0.85), layer("last", linear_accuracy=0.25)),
        "bn",
        "11% in evaluation mode",
    ),
    "bottleneck": (both(POOR, replay(0.85), width(1)), both(POOR, replay(0.85)), "last", "only 1 unit"),
    "dropout_in_eval": (observed(dropout={"layer": "first"}), observed(), "first", "training=self.training"),
}


def fail(kind, error):
    raise error


def reviewed(*changes, ignore=()):
    run, review = sound_run(), Review()
    both(*changes)(run)
    review.update(run, ignore, fail)
    return review


def test_a_sound_run_passes_every_check_that_applies():
    review = reviewed()
    assert review.findings == [] and set(CASES) == set(RULES)
    assert [kind for kind, reason in review.checks.items() if reason != PASSED] == ["target_scale"]


@pytest.mark.parametrize("kind", CASES)
def test_a_rule_tells_its_fault_from_the_look_alike(kind):
    fault, look_alike, first_layer, words = CASES[kind]
    (finding,) = reviewed(fault).findings
    assert (finding.kind, next(iter(finding.layers), None)) == (kind, first_layer) and words in finding.message
    review = reviewed(look_alike)
    assert review.findings == [] and review.checks[kind] == PASSED


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (tokens(empty=95), "bad_targets", "no label but -100"),
        (tokens(counted_padding=300), "bad_targets", "25% of the labels"),
        (term("first", counted=0), "bad_targets", "ignored all"),
        (blocks("rate", lambda step: 0.01 * (step < 200)), "learning_rate", "since step 200"),
        (blocks("rate", lambda step: 0.01 * (step < 900)), None, ""),
        (steps(schedule_steps=64_000), "learning_rate", "64000 steps long"),
        (both(accuracy(0.1), lambda run: run.now.weights["fc"].update(change=1e-3)), "learning_rate", "raise the"),
        (steps(groups=[]), "not_learning", "no weight that requires gradients"),
        (steps(non_finite={"step": 977, "origin": "gradients"}), "non_finite", "non_finite, step 977"),
        (batches(twins=300, conflicting_twins=300, distinct=0.85), "labels_uninformative", "for 300 of them"),
        (batches(copies=400, repeats=0.4, **OVERSAMPLED), "leak", "400 of 1000"),
        (batches(copies=400, repeats=0.4, **OVERSAMPLED | {"least_copied_share": 0.3}), None, ""),
        (batches(copies=400, repeats=0.4, **OVERSAMPLED | {"most_copied_originals": 1}), None, ""),
        (both(NOTHING_PREDICTS, replay(0.85)), "labels_uninformative", "loss of 0.4 where a constant guess gets 2.3"),
        (both(NOTHING_PREDICTS, NOT_FITTED), "poor_predictions", "Neither the inputs' neighbours"),
        (both(no_score, NOT_FITTED), "poor_predictions", "cross_entropy is 2.3 in the recent steps"),
        (no_score, None, ""),
        (both(layer("first", dead_units=0.9), moved(8)), "dead_units", "8 times their norm. Lower the learning rate"),
        (both(layer("first", dead_units=0.9), moved(1)), "dead_units", "step 0. Check the size of the loss"),
        (
            both(still(0, 500, 1000), none_moved, blocks("loss", lambda _: 0.0)),
            "not_learning",
            "exactly 0 at every step",
        ),
        (both(held_out_neighbours(0.1), batches(distinct=1)), "labels_uninformative", "in 1000 validation samples"),
        (both(held_out_neighbours(0.1), batches(distinct=0.5)), None, ""),
        (batches(twins=1024, conflicting_twins=1000, distinct=0.1), None, ""),
    ],
)
def test_further_forms_of_a_kind(fault, kind, words):
    found = [(finding.kind, words in str(finding)) for finding in reviewed(fault).findings]
    assert found == ([(kind, True)] if kind else [])


def test_targets_that_an_embedding_also_gets_have_not_passed():
    shifted = {"aligned": 900, "by_shift": [20, 900, 20]}
    assert reviewed(term("first", **shifted, embedded=20)).checks["bad_targets"] == PASSED
    assert "only an encoder" in reviewed(term("first", **shifted, embedded=900)).checks["bad_targets"]


def test_validation_samples_that_are_just_the_training_samples_have_not_passed():
    review = reviewed(batches(copies=1024, held_out=1024))
    assert review.findings == [] and "not the training data" in review.checks["leak"]


def test_a_symptom_is_put_down_to_its_cause_unless_that_is_ignored():
    changes = entrance(70), layer("last", dead_units=0.9)
    review = reviewed(*changes)
    assert [finding.kind for finding in review.findings] == ["input_scale"]
    assert "another finding" in review.checks["dead_units"]
    assert [finding.kind for finding in reviewed(*changes, ignore=["input_scale"]).findings] == ["dead_units"]


def test_a_cause_that_is_seen_late_replaces_the_symptoms_that_followed_its_beginning():
    run, review = sound_run(), Review()
    layer("first", dead_units=0.9)(run)
    review.update(run, (), fail)
    assert [finding.kind for finding in review.findings] == ["dead_units"]
    both(RISEN, WARM_UP)(run)
    review.update(run, (), fail)
    assert [(finding.kind, finding.step) for finding in review.findings] == [("learning_rate", 120)]


def test_of_two_symptoms_that_spread_the_earlier_layer_decides():
    for first, last in (("dead_units", "scale"), ("scale", "dead_units")):
        values = {"dead_units": {"dead_units": 0.9}, "scale": {"mean_width": 4e5}}
        (finding,) = reviewed(layer("first", **values[first]), layer("last", **values[last])).findings
        assert finding.kind == first


def test_a_finding_has_the_steps_at_which_it_came_and_went():
    (finding,) = reviewed(lambda run: run.history[1].scalars["first"].update(dead_units=0.9)).findings
    assert (finding.step, finding.resolved_step) == (500, 1000)


def test_reviewing_again_adds_nothing():
    run, review = sound_run(), Review()
    layer("first", dead_units=0.9)(run)
    assert len(review.update(run, (), fail)) == 1 and review.update(run, (), fail) == []


def test_without_a_measurement_no_check_has_passed():
    review = Review()
    assert review.update(Evidence(7), (), fail) == []
    assert set(review.checks) == set(RULES) and PASSED not in review.checks.values()


def test_each_rule_says_what_it_looks_for():
    assert [kind for kind, rule in RULES.items() if not (rule.check.__doc__ or "").startswith("Look for ")] == []
