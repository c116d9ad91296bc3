"""Turning symptoms into findings: one for each fault, at the first layer that shows it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from lightning_geom._errors import describe, unknown
from lightning_geom.findings import activations, data, learning, optimisation, predictions, targets, wiring  # noqa: F401
from lightning_geom.findings.finding import RULES, Evidence, Finding, Rule, Symptom

OnError = Callable[[str, Exception], None]

PASSED = ""


def _moments(run: Evidence, since: int) -> list[Evidence]:
    """Return the run as it was at each step after `since` that was measured, and as it is now."""
    steps = {each.step for each in (*run.history, run.training) if each is not None and each.step > since}
    return [run.until(step) for step in sorted({*steps, run.step})]


def _is_explained(kind: str, present: dict[str, Symptom], findings: list[Finding], run: Evidence) -> bool:
    """Return whether a cause has been seen, or whether an earlier layer has a symptom that spreads to this one."""
    # What a fault in the data or the loss has done to a network outlasts the sign of it.
    causes = {*present, *(each.kind for each in findings if each.kind in RULES and not RULES[each.kind].spreads)}
    if causes & set(RULES[kind].explained_by):
        return True
    if not RULES[kind].spreads or kind == "non_finite":
        return False
    order = [*run.now.scalars, *run.now.output_geometry]
    lasting = {finding.kind for finding in findings if finding.resolved_step is None}

    def precedence(name: str) -> tuple[int, bool, int]:
        return min(map(order.index, present[name].layers), default=-1), name not in lasting, list(RULES).index(name)

    return kind != min((name for name in present if RULES[name].spreads), key=precedence)


def _is_shown(finding: Finding, rule: Rule, symptom: Symptom | None) -> bool:
    layers = finding.layers[: 1 if rule.is_by_layer else None]
    return symptom is not None and (not layers or not set(layers).isdisjoint(symptom.layers))


def _end_findings(findings: list[Finding], symptoms: dict[str, Symptom | None], step: int) -> None:
    for finding in [each for each in findings if each.resolved_step is None and each.kind in symptoms]:
        rule = RULES[finding.kind]
        if _is_shown(finding, rule, symptoms[finding.kind]):
            continue
        if rule.is_withdrawn:
            findings.remove(finding)
        else:
            finding.resolved_step = step


def _explains(cause: str, kind: str) -> bool:
    return kind in RULES and cause in RULES[kind].explained_by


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
    began = symptom.step or step
    # A cause that is seen late takes the place of the symptoms that have come since it began.
    findings[:] = [each for each in findings if each.step <= began or not _explains(kind, each.kind)]
    findings.append(Finding(kind, symptom.layers, began, None, symptom.message))
    return findings[-1]


@dataclass
class Review:
    """The findings of one run. All ranks have the same evidence, and so come to the same.

    Attributes:
        checks: By kind that was not found, `PASSED` or why that cannot be said.
        settled: The last measured step that has been judged.
    """

    findings: list[Finding] = field(default_factory=list)
    checks: dict[str, str] = field(default_factory=dict)
    settled: int = -1

    def _judge(self, run: Evidence, ignore: Collection[str], on_error: OnError) -> list[Finding | None]:
        symptoms: dict[str, Symptom | None] = {}
        self.checks = {}
        for kind, rule in RULES.items():
            try:
                if kind in ignore:
                    symptoms[kind], status = None, "is in `ignore`"
                elif not (status := rule.obstacle(run) or ""):
                    symptoms[kind] = rule.check(run)
                    status = "its symptom is put down to another finding" if symptoms[kind] else PASSED
            except Exception as error:  # One rule's fault must not silence the others.
                on_error(kind, error)
                status = f"the check failed ({describe(error)})"
            self.checks[kind] = status
        seen = {kind: symptom for kind, symptom in symptoms.items() if symptom is not None}
        known = {*seen, *(finding.kind for finding in self.findings)}
        present = {kind: symptom for kind, symptom in seen.items() if known.isdisjoint(symptom.unless)}
        if "non_finite" in present:
            hidden = [kind for kind in symptoms if kind not in seen]
            self.checks |= {kind: "is hidden by NaN" for kind in hidden if kind not in ignore}
        else:
            _end_findings(self.findings, symptoms, run.step)
        news = [kind for kind in present if not _is_explained(kind, present, self.findings, run)]
        return [_open_finding(self.findings, kind, present[kind], run.step) for kind in news]

    def update(self, run: Evidence, ignore: Collection[str], on_error: OnError) -> list[Finding]:
        """Bring the findings up to date, and return those that this adds. `on_error` gets each rule that fails."""
        added = [new for moment in _moments(run, self.settled) for new in self._judge(moment, ignore, on_error)]
        for finding in self.findings:
            self.checks.pop(finding.kind, None)
        self.settled = max((each.step for each in (*run.history[-1:], run.training) if each is not None), default=-1)
        return [finding for finding in added if finding is not None and finding in self.findings]


def checked_kinds(given: str | Iterable[str] | None, argument: str) -> tuple[str, ...]:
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
