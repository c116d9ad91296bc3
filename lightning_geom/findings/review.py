"""Turning symptoms into findings: one for each fault, at the first layer that shows it."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from lightning_geom._errors import describe, unknown
from lightning_geom.findings import activations, data, learning, predictions, wiring  # noqa: F401  They register rules.
from lightning_geom.findings.finding import RULES, Evidence, Finding, Rule, Symptom

if TYPE_CHECKING:
    from lightning_geom.measurement.snapshot import Snapshot

OnError = Callable[[str, Exception], None]

PASSED = ""


def _until(history: Sequence["Snapshot"], step: int) -> Sequence["Snapshot"]:
    return history[: bisect_right(history, step, key=lambda snapshot: snapshot.step)]


def _moments(run: Evidence, since: int) -> Iterator[tuple[int, Evidence]]:
    steps = {snapshot.step for snapshot in run.history} | ({run.training.step} if run.training else set())
    for step in sorted(step for step in steps if step >= since):
        if history := _until(run.history, step):
            probes = {name: _until(snapshots, step) for name, snapshots in run.probes.items()}
            training = run.training if run.training and run.training.step <= step else None
            yield step, Evidence.comparable(history, probes, training)


def _symptoms(run: Evidence, on_error: OnError) -> dict[str, Symptom | None]:
    """Return each kind's symptom, or None. A kind that cannot be checked, or whose rule fails, is absent."""
    found = {}
    for kind, rule in RULES.items():
        try:
            if rule.obstacle(run) is None:
                found[kind] = rule.check(run)
        except Exception as error:
            on_error(kind, error)
    return found


def _is_explained(kind: str, present: dict[str, Symptom], findings: list[Finding], order: list[str]) -> bool:
    """Return whether a cause has been seen, or whether an earlier layer has a symptom that spreads to this one."""
    # What a fault in the data or the loss has done to a network outlasts the sign of it.
    causes = {*present, *(each.kind for each in findings if each.kind in RULES and not RULES[each.kind].spreads)}
    if causes & set(RULES[kind].explained_by):
        return True
    if not RULES[kind].spreads or kind == "non_finite":
        return False
    lasting = {finding.kind for finding in findings if finding.resolved_step is None}

    def precedence(name: str) -> tuple[int, bool, int]:
        return order.index(present[name].layers[0]), name not in lasting, list(RULES).index(name)

    return kind != min((name for name in present if RULES[name].spreads), key=precedence)


def _is_shown(finding: Finding, rule: Rule, symptom: Symptom | None) -> bool:
    return symptom is not None and bool(set(finding.layers[: 1 if rule.is_by_layer else None]) & set(symptom.layers))


def _end_findings(findings: list[Finding], symptoms: dict[str, Symptom | None], step: int) -> None:
    for finding in [each for each in findings if each.resolved_step is None and each.kind in symptoms]:
        rule = RULES[finding.kind]
        if _is_shown(finding, rule, symptoms[finding.kind]):
            continue
        if rule.is_withdrawn:
            findings.remove(finding)
        else:
            finding.resolved_step = step


def _open_finding(findings: list[Finding], kind: str, symptom: Symptom, step: int) -> Finding | None:
    """Add and return a finding for `symptom`, unless there is one for its layers."""
    rule = RULES[kind]
    known = [finding for finding in findings if finding.kind == kind]
    if any(finding.resolved_step is None for finding in known):
        if symptom.addition is None:
            return None
        symptom = symptom.addition
    for finding in known:
        if _is_shown(finding, rule, symptom):  # A number that hovers at a threshold is still one fault.
            finding.resolved_step = None
            return None
    findings.append(Finding(kind, symptom.layers, step, None, symptom.message))
    return findings[-1]


def review(
    findings: list[Finding], run: Evidence, since: int, ignore: Collection[str], on_error: OnError
) -> list[Finding]:
    """Bring `findings` up to date with the measurements from step `since` on, and return those that it adds."""
    added = []
    for step, moment in _moments(run, since):
        symptoms = {kind: None if kind in ignore else found for kind, found in _symptoms(moment, on_error).items()}
        present = {kind: symptom for kind, symptom in symptoms.items() if symptom is not None}
        if "non_finite" not in present:  # NaN hides every other symptom.
            _end_findings(findings, symptoms, step)
        order = [*moment.now.scalars, *moment.now.output_geometry]
        news = [kind for kind in present if not _is_explained(kind, present, findings, order)]
        added += [_open_finding(findings, kind, present[kind], step) for kind in news]
    return [finding for finding in added if finding is not None and finding in findings]


def _status(rule: Rule, run: Evidence) -> str:
    try:
        return rule.obstacle(run) or ("its symptom is put down to another finding" if rule.check(run) else PASSED)
    except Exception as error:
        return f"the check failed ({describe(error)})"


def check_statuses(findings: Sequence[Finding], run: Evidence, ignore: Collection[str]) -> dict[str, str]:
    """Return, for each kind without a finding, `PASSED` or why that cannot be said."""
    found = {finding.kind for finding in findings}
    run = Evidence.comparable(run.history, run.probes, run.training)
    kinds = [kind for kind in RULES if kind not in found and run.history]
    return {kind: "is in `ignore`" if kind in ignore else _status(RULES[kind], run) for kind in kinds}


def checked_kinds(given: str | Iterable[str] | None, argument: str = "ignore") -> tuple[str, ...]:
    """Return the kinds of finding that a user's argument names, or raise."""
    if not isinstance(given, Iterable | None):
        raise TypeError(
            f"`{argument}` must list kinds of finding, as in ['scale'], got {given!r}. They are: {', '.join(RULES)}."
        )
    kinds = (given,) if isinstance(given, str) else tuple(given or ())
    for kind in kinds:
        if kind not in RULES:
            raise ValueError(unknown(f"kind of finding in `{argument}`", kind, RULES))
    return kinds
