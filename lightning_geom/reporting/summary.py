"""A run in a few sentences, for the console and the report: whether it learned, and what its first steps were."""

import math

import numpy as np

from lightning_geom._errors import counted
from lightning_geom.findings.scores import is_trivial, recent_losses
from lightning_geom.measurement.readings import on_latest_probe
from lightning_geom.reporting.noise import rounded, standard_error
from lightning_geom.storage.run import Run
from lightning_geom.training.record import Group, StepRecord, Term, TokenSums, guess_loss, guess_name, mean_loss

_LEAST_FALL = 0.05  # Of a loss.
_LEAST_SETBACK = 0.05  # Of a score.
_MOST_GROUPS = 3


def _verdict_of_score(run: Run) -> str | None:
    history = on_latest_probe(run.history)
    name = "accuracy" if "accuracy" in history[-1].output else "r2"
    if name not in history[-1].output or history[-1].step < run.steps.step:
        return None
    best = max(history, key=lambda snapshot: np.nan_to_num(snapshot.output.get(name, math.nan), nan=-math.inf))
    start, peak, end = (snapshot.output.get(name, math.nan) for snapshot in (history[0], best, history[-1]))
    guess = history[-1].output.get("trivial_accuracy", 0)
    rows = int(history[-1].predictions.get("rows", history[-1].samples))
    error = standard_error(name, end, rows)
    has_fallen = best is not history[0] and not end > peak - max(_LEAST_SETBACK, 4 * error) and peak > start + 2 * error

    def shown(score: float) -> str:
        return rounded(score, standard_error(name, score, rows))

    way = (
        f"rose from {shown(start)} to {shown(peak)} by step {best.step} and fell"
        if has_fallen
        else f"went from {shown(start)}"
    )
    numbers = f"its {name} {way} to {shown(end)}, where a constant guess gets {shown(guess)}"
    if not end > guess + 2 * error:
        return f"The model has {'lost what it had' if has_fallen else 'not'} learned: {numbers}."
    if has_fallen:
        return f"The model has lost some of what it had learned: {numbers}."
    if not end > start + 2 * error:
        return f"The model is no better than before: {numbers}."
    return (
        f"The model {'has hardly ' if history[-1].predictions and is_trivial(history[-1]) else ''}learned: {numbers}."
    )


def _verdict_on_learning(run: Run) -> str:
    if run.history and (by_score := _verdict_of_score(run)):
        return by_score
    if len(blocks := run.steps.blocks) < 2 or run.steps.optimizers != 1:
        return "Whether the model learned cannot be told: it has no score, and no single loss to follow."
    start, end = blocks[0]["loss"], blocks[-1]["loss"]
    has_fallen = end < start - _LEAST_FALL * abs(start)
    text = f"The training loss {'fell' if has_fallen else 'has not fallen: it went'} from {start:.3g} to {end:.3g}."
    loss, guess = recent_losses(run.steps)
    if not guess > 0 or (term := run.steps.data_terms[0])["is_weighted"]:
        return text
    return f"{text} Its recent {term['name']} is {loss:.3g} a target, where {guess_name(term)} gets {guess:.3g}."


def verdict(run: Run) -> str:
    """Return whether the model learned, by its score on the probe or else by its loss, and the findings that last."""
    lasting = dict.fromkeys(finding.kind for finding in run.findings if finding.resolved_step is None)
    return _verdict_on_learning(run) + (f" Found: {', '.join(lasting)}." if lasting else "")


def _group(group: Group, step: int) -> str:
    return f"{group['weights']:,} trained by {group['optimizer']}, at a rate of {group['rate']:.3g} in step {step}"


def _term(term: Term) -> str:
    sums = term["first"]
    if not sums.get("counted"):
        return (
            f"{term['name']} with no target that counts"
            if term["name"]
            else "a term whose targets are out of sight, as in a fused or hand-written loss"
        )
    text = f"{term['name']} {mean_loss(sums):.3g} ({guess_name(term)}: {guess_loss(term, sums):.3g})"
    if "sizes" in sums:
        sizes = sums["sizes"]
        text += f" on {sum(map(bool, sizes))} of {len(sizes)} classes, the largest with {max(sizes) / sum(sizes):.0%}"
    elif "least" in sums:
        text += f" on targets from {sums['least']:.3g} to {sums['most']:.3g}"
    return text + (
        f", ignoring {1 - sums['counted'] / sums['entries']:.0%}" if sums["counted"] < sums["entries"] else ""
    )


def _tokens(tokens: TokenSums) -> str:
    padding = "padding counts" if tokens["counted_padding"] else "padding does not count"
    ends = f"{tokens['counted_ends']:.0f} of {counted(int(tokens['ends']), 'end token')} count"
    return f"{tokens['counted']:.0f} of {tokens['real']:.0f} count; {padding}; {ends}"


def first_steps(record: StepRecord) -> dict[str, str]:
    """Return facts of the first steps by topic, for the mistakes that no rule knows. Without steps there are none."""
    if not record.blocks:
        return {}
    groups = [_group(group, record.blocks[0]["step"]) for group in record.groups if group["weights"]] or ["none"]
    more = [f"{len(groups) - _MOST_GROUPS} more groups"] if len(groups) > _MOST_GROUPS else []
    planned = f"{record.last_step:,.0f} planned" if record.last_step > 0 else ""
    epoch = f"an epoch reads {record.epoch_fraction:.0%} of the data" if record.epoch_fraction > 0 else ""
    facts = {
        "weights": "; ".join(
            [*groups[:_MOST_GROUPS], *more, *([f"{record.frozen:,} frozen"] if record.frozen else [])]
        ),
        "steps": "; ".join(filter(None, (planned, epoch))),
        "loss": "; ".join(dict.fromkeys(map(_term, record.terms))),
        "tokens": _tokens(record.tokens) if record.tokens else "",
    }
    return {topic: text for topic, text in facts.items() if text}
