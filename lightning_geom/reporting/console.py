"""What is printed during a fit and at its end."""

import math
import textwrap

from lightning_geom._errors import counted
from lightning_geom.measurement.readings import AT_THEIR_LARGEST, on_latest_probe, overview, overview_layer, value
from lightning_geom.reporting.summary import first_steps
from lightning_geom.reporting.tables import grouped_checks, short_number
from lightning_geom.runtime.devices import Clock
from lightning_geom.storage.files import Location, shown
from lightning_geom.storage.run import Run
from lightning_geom.training.record import StepRecord

_LINE_WIDTH = 110


def _overview_lines(run: Run) -> list[str]:
    """Return a heading, and a line with the first and the last value of each overview quantity, at one layer."""
    history = on_latest_probe(run.history)
    first, last = history[0], history[-1]
    lines = [f"Overview at step {first.step} > {last.step}, of {last.features_layer}"]
    for quantity, last_value in overview(last).items():
        layer = overview_layer(last, quantity)
        scores = (each.output[quantity] for each in history if quantity in each.output)  # No step precedes the first.
        first_value = next(scores) if layer is None else value(first, layer, quantity)
        line = f"  {quantity:<23}{short_number(first_value):>9} > {short_number(last_value):<9}"
        if quantity in AT_THEIR_LARGEST and not math.isnan(last_value):
            line += f"  at {layer}"
        if quantity == "accuracy":
            line += f"  a constant guess gets {short_number(last.output['trivial_accuracy'])}"
        lines.append(line.rstrip())
    return lines


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, _LINE_WIDTH, initial_indent=indent, subsequent_indent="    ")


def _finding_lines(run: Run) -> list[str]:
    """Return the findings, the checks that passed, and those that could not run."""
    lines = ["Findings:"] if run.findings else []
    for finding in run.findings:
        lines += _wrapped(str(finding), "  - ")
    passed, lacking, _ = grouped_checks(run.checks)
    if passed:
        lines.append(f"{counted(len(passed), 'other check' if run.findings else 'check')} passed.")
    for reason, kinds in lacking.items():
        lines += _wrapped(f"Not checked: {', '.join(kinds)} ({reason}).", "")
    return lines


def first_steps_text(record: StepRecord) -> str:
    lines = [f"  {topic + ':':<11}{text}" for topic, text in first_steps(record).items()]
    return "\n".join([f"The first {counted(record.steps, 'step')} had", *lines])


def closing_summary(owner: str, run: Run, clock: Clock, report: Location | None, unchecked: str) -> str:
    """Return the overview, the findings, the cost and the report's path, which are printed at the end of a fit.

    `unchecked` says why the training data could not be compared with the probe, or is "" if they were.
    """
    if not run.history:
        return "\n".join([f"{owner} has measured nothing. Its warnings say why.", *_finding_lines(run)])
    lines = _overview_lines(run) + _finding_lines(run)
    if lagging := run.history[-1].lagging:
        lines.append(
            f"From {lagging[0]} on, BatchNorm's running statistics are still mostly their initial values, which spoils "
            "these numbers and your validation. Train longer, or use `torch.optim.swa_utils.update_bn`."
        )
    if unchecked:
        lines.append(f"The training data were not compared with the probe: {unchecked}")
    cost = f"Measuring took {clock.seconds:.1f} s, {clock.fraction:.1%} of this fit."
    lines.append(f"{cost} Report: {shown(report)}" if report else cost)
    return "\n".join(lines)
