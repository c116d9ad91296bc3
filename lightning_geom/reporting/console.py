"""The summary that is printed at the end of a fit."""

import math
import textwrap

from lightning_geom._errors import counted
from lightning_geom.findings.readings import on_latest_probe, value
from lightning_geom.measurement.clock import Clock
from lightning_geom.measurement.overview import AT_THEIR_LARGEST, overview, overview_layer
from lightning_geom.measurement.record import RunRecord
from lightning_geom.reporting.locations import Location
from lightning_geom.reporting.tables import grouped_checks, short_number

_LINE_WIDTH = 110


def _overview_lines(record: RunRecord) -> list[str]:
    """Return a heading, and a line with the first and the last value of each overview quantity, at one layer."""
    first = on_latest_probe(record.history)[0]
    last = record.history[-1]
    lines = [f"Overview at step {first.step} > {last.step}, of {last.features_layer}"]
    for quantity, last_value in overview(last).items():
        layer = overview_layer(last, quantity)
        first_value = first.output.get(quantity, math.nan) if layer is None else value(first, layer, quantity)
        line = f"  {quantity:<23}{short_number(first_value):>9} > {short_number(last_value):<9}"
        if quantity in AT_THEIR_LARGEST and not math.isnan(last_value):
            line += f"  at {layer}"
        if quantity == "accuracy":
            line += f"  a constant guess gets {short_number(last.output['trivial_accuracy'])}"
        lines.append(line.rstrip())
    return lines


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, _LINE_WIDTH, initial_indent=indent, subsequent_indent="    ")


def _finding_lines(record: RunRecord) -> list[str]:
    """Return the findings, the checks that passed, and those that could not run."""
    lines = ["Findings:"] if record.findings else []
    for finding in record.findings:
        lines += _wrapped(str(finding), "  - ")
    passed, unchecked = grouped_checks(record.checks)
    if passed:
        lines += _wrapped(f"{counted(len(passed), 'check')} passed: {', '.join(passed)}.", "")
    if unchecked:
        lines.append("Not checked:")
    for reason, kinds in unchecked.items():
        lines += _wrapped(f"{', '.join(kinds)}: {reason}.", "  ")
    return lines


def closing_summary(record: RunRecord, clock: Clock, report: Location | None, unchecked: str) -> str:
    """Return the text that is printed at the end of a fit.

    Args:
        record: The main probe's history and findings.
        clock: The time that measuring took.
        report: The path of the HTML report, if one was written.
        unchecked: Why the training data could not be compared with the probe, or "" if they were.

    Returns:
        The overview, the findings, the cost and the report's path, on several lines.
    """
    if not record.history:
        return "GeometryMonitor has measured nothing. Its warnings say why."
    lines = _overview_lines(record) + _finding_lines(record)
    if lagging := record.history[-1].lagging:
        lines.append(
            f"From {lagging[0]} on, BatchNorm's running statistics are still mostly their initial values, which spoils "
            "these numbers and your validation. Train longer, or use `torch.optim.swa_utils.update_bn`."
        )
    if unchecked:
        lines.append(f"The training data were not compared with the probe: {unchecked}")
    lines.append(f"Measuring took {clock.seconds:.1f} s, {clock.fraction:.1%} of this fit.")
    if report:
        lines.append(f"Report: {report}")
    return "\n".join(lines)
