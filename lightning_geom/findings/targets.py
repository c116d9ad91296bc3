"""Rules on the targets that the real steps had, and on how the loss's terms met them."""

import math
from collections.abc import Iterator
from statistics import median

from lightning_geom.findings import requirements
from lightning_geom.findings.finding import Evidence, Symptom, rule
from lightning_geom.findings.scores import recent_losses
from lightning_geom.training.record import StepRecord, Term, TokenSums, guess_name

_NEARLY_ALL = 0.98
_MOST_EMPTY_TEXTS = 0.9
_MOST_OUTSIDE = 0.02
_LEAST_CASES = 8  # Of a kind of target, before its absence from the loss means something.
_RANGES = {"sigmoid": "0 to 1", "tanh": "-1 to 1", "relu": "0 upwards", "softplus": "0 upwards"}

_MOST_CLASSES = 32
_RARE_SHARE, _LEAST_RARE_CASES = 0.25, 20  # The share is that of the most common class.
_LEAST_RECALL, _SOUND_RECALL = 1 / 3, 0.8
_MOST_PULL = 10
_NEAR_THE_GUESS = 0.9


def _token_faults(tokens: TokenSums) -> Iterator[str]:
    texts, counted = tokens["texts"], tokens["counted"]
    if tokens["empty"] >= _MOST_EMPTY_TEXTS * texts:
        yield (
            f"{tokens['empty']:.0f} of the first {texts:.0f} texts have no label but -100, so they teach nothing. "
            "Check what masks the labels: a template's marker that is never found, or a prompt that fills the length."
        )
    if tokens["counted_padding"] >= max(_LEAST_CASES, tokens["padding"] / 2):
        share = tokens["counted_padding"] / (tokens["counted_padding"] + counted)
        yield (
            f"Padding makes up {share:.0%} of the labels that count, so the model is trained to predict it. Set the "
            "labels to -100 where `attention_mask` is 0."
        )
    if tokens["ends"] >= _LEAST_CASES and not tokens["counted_ends"] and tokens["copies"] >= _NEARLY_ALL * counted:
        yield (
            f"{tokens['ends']:.0f} of the first {texts:.0f} texts end in the end token, and it is never a label, so "
            "the model cannot learn to stop. Mask padding by `attention_mask`, or give it an id of its own."
        )


def _term_faults(term: Term) -> Iterator[str]:
    sums, name = term["first"], term["name"]
    entries, counted = sums.get("entries", 0), sums.get("counted", 0)
    if entries and not counted:
        yield f"{name} has ignored all of its first {entries:.0f} targets. Check `ignore_index`, and what masks them."
    if sums.get("outside", 0) > _MOST_OUTSIDE * entries:
        bound = f"the output of a {term['limit']}, from {_RANGES.get(term['limit'])}, cannot reach"
        yield (
            f"The targets of {name} run from {sums['least']:.3g} to {sums['most']:.3g}, which "
            + (f"{bound}. Scale them, or remove it." if term["limit"] in _RANGES else "is beyond 0 to 1. Scale them.")
        )
    if "ignored" in term and term["classes"] == 2 and min(counted, entries - counted) >= _LEAST_CASES:
        yield (
            f"{name} ignores class {term['ignored']} of its two, so the model sees only the other. Give this loss no "
            "`ignore_index`."
        )
    aligned = sums.get("aligned", 0)
    if aligned >= _LEAST_CASES**2:
        own, following, later = (count >= _NEARLY_ALL * aligned for count in sums["by_shift"])
        if own and not following:
            yield (
                "Each position's target is the token that the model gets there, so it learns to copy. For the next "
                "token, compare the logits up to the last position with the tokens from the second on."
            )
        if later and not following:
            yield (
                "Each position's target is the token after the next. The labels are shifted twice: a model that takes "
                "`labels` shifts them itself."
            )


def _has_targets(run: Evidence) -> str | None:
    for term in run.steps.data_terms:
        sums = term["first"]
        if sums.get("embedded", 0) >= _NEARLY_ALL * sums.get("aligned", 0) > 0 and not any(_term_faults(term)):
            return "needs you to make sure that only an encoder, and no decoder, gets the targets as they are"
    return None if run.steps.tokens else requirements.loss_with_target(run)


@rule(needs=[_has_targets], reads_snapshots=False)
def bad_targets(run: Evidence) -> Symptom | None:
    """Look for targets that are out of range, or wrongly masked or shifted."""
    record = run.steps
    faults = [*(_token_faults(record.tokens) if record.tokens else ())]
    faults += [text for term in record.data_terms for text in _term_faults(term)]
    return Symptom([], faults[0]) if faults else None


def class_terms(record: StepRecord) -> list[Term]:
    """Return the terms over a few classes that have been watched since the first steps. Those over tokens have many."""
    terms = [term for term in record.data_terms if "sizes" in term["recent"] and "aligned" not in term["first"]]
    return [term for term in terms if term["classes"] <= _MOST_CLASSES and sum(map(bool, term["recent"]["sizes"])) > 1]


def _has_classes(run: Evidence) -> str | None:
    is_classifier = any("sizes" in t["first"] and t["classes"] <= _MOST_CLASSES for t in run.steps.data_terms)
    return None if is_classifier else f"is for losses over at most {_MOST_CLASSES} classes"


@rule(
    *("non_finite", "scale", "dead_units", "collapse", "not_learning", "bad_targets", "wrong_loss_input", "unshuffled"),
    needs=[requirements.loss_with_target, _has_classes, requirements.late_steps],
    is_withdrawn=True,
    reads_snapshots=False,
)
def imbalance(run: Evidence) -> Symptom | None:
    """Look for a rare class that the model hardly ever names."""
    for term in class_terms(run.steps):
        sizes, hits = term["recent"]["sizes"], term["recent"]["hits"]
        common = sizes.index(max(sizes))
        rare = [k for k, size in enumerate(sizes) if _LEAST_RARE_CASES <= size <= _RARE_SHARE * sizes[common]]
        missed = [k for k in rare if hits[k] < _LEAST_RECALL * sizes[k]]
        if missed and hits[common] > _SOUND_RECALL * sizes[common]:
            k = missed[0]
            advice = "Give it more weight" if term["is_weighted"] else "Weight the loss or the sampler"
            return Symptom(
                [],
                f"Class {k} has {sizes[k] / sum(sizes):.1%} of the targets, and in training only "
                f"{hits[k] / sizes[k]:.0%} of those are predicted, against {hits[common] / sizes[common]:.0%} for "
                f"class {common}. {advice}, or choose a threshold on validation data.",
            )
    return None


def _has_two_kinds_of_term(run: Evidence) -> str | None:
    return None if run.steps.pulls else "is for losses that add a penalty to a term that fits the data"


@rule(
    *("non_finite", "bad_targets", "wrong_loss_input"),
    needs=[requirements.loss_with_target, _has_two_kinds_of_term, requirements.late_steps],
    is_withdrawn=True,
    reads_snapshots=False,
)
def loss_outweighed(run: Evidence) -> Symptom | None:
    """Look for a penalty that wins against the term that fits the data."""
    # A ratio of pulls alone means nothing, and a penalty that has won pulls no more. So it is that of the first steps.
    pull, term = median(run.steps.pulls), run.steps.data_terms[0]
    loss, guess = recent_losses(run.steps)
    if pull < _MOST_PULL or not loss > _NEAR_THE_GUESS * guess > 0 or math.isinf(loss):
        return None
    return Symptom(
        [],
        f"At the start, the terms without a target pulled {pull:.0f} times as hard as {term['name']}, which is still "
        f"at {loss:.3g}, where {guess_name(term)} gets {guess:.3g}. Lower their weight, and check that one is not "
        "summed where the other is averaged.",
    )
