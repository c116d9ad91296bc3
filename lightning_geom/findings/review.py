"""Turning symptoms into findings: one for each fault, at the first layer that shows it."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from lightning_geom._errors import unknown
from lightning_geom.findings import activations, data, learning  # noqa: F401  They register their rules.
from lightning_geom.findings.finding import RULES, Evidence, Finding, Symptom

if TYPE_CHECKING:
    from lightning_geom.measurement.snapshot import Snapshot

OnError = Callable[[str, Exception], None]


def _until(history: Sequence["Snapshot"], step: int) -> Sequence["Snapshot"]:
    return history[: bisect_right(history, step, key=lambda snapshot: snapshot.step)]


def _moments(run: Evidence, since: int) -> Iterator[tuple[int, Evidence]]:
    steps = {snapshot.step for snapshot in run.history} | ({run.training.step} if run.training else set())
    for step in sorted(step for step in steps if step >= since):
        if history := _until(run.history, step):
            probes = {name: _until(snapshots, step) for name, snapshots in run.probes.items()}
            yield step, Evidence(history, probes, run.training if run.training and run.training.step <= step else None)


def _symptoms(run: Evidence, on_error: OnError) -> dict[str, Symptom | None]:
    """A kind whose rule failed is absent."""
    found = {}
    for kind, rule in RULES.items():
        try:
            found[kind] = rule.check(run)
        except Exception as error:
            on_error(kind, error)
    return found


def _is_news(kind: str, present: dict[str, Symptom], lasting: Collection[str], order: list[str]) -> bool:
    if any(other in present for other in RULES[kind].explained_by):
        return False
    if not RULES[kind].spreads or kind == "non_finite":
        return True

    def precedence(name: str) -> tuple[int, bool, int]:
        return order.index(present[name].layers[0]), name not in lasting, list(RULES).index(name)

    return kind == min((name for name in present if RULES[name].spreads), key=precedence)


def review(findings: list[Finding], run: Evidence, since: int, ignore: Collection[str], on_error: OnError) -> None:
    """Bring `findings` up to date with the measurements from step `since` on."""
    for step, moment in _moments(run, since):
        symptoms = _symptoms(moment, on_error)
        present = {kind: symptom for kind, symptom in symptoms.items() if symptom is not None and kind not in ignore}
        known = {finding.kind: finding for finding in findings}
        lasting = [kind for kind, finding in known.items() if finding.resolved_step is None]
        for kind in lasting:
            # NaN hides every other symptom.
            if kind in symptoms and kind not in present and "non_finite" not in present:
                known[kind].resolved_step = step
        for kind, symptom in present.items():
            if kind in lasting or not _is_news(kind, present, lasting, list(moment.now.scalars)):
                continue
            if kind in known:  # A number that hovers at a threshold is still one fault.
                known[kind].resolved_step = None
            else:
                findings.append(Finding(kind, symptom.layers, step, None, symptom.message))


def checked_kinds(ignore: str | Iterable[str] | None) -> tuple[str, ...]:
    if not isinstance(ignore, Iterable | None):
        raise TypeError(
            f"`ignore` must list kinds of finding, as in ['scale'], got {ignore!r}. They are: {', '.join(RULES)}."
        )
    kinds = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    for kind in kinds:
        if kind not in RULES:
            raise ValueError(unknown("kind of finding in `ignore`", kind, RULES))
    return kinds
