"""What the terminal shows at the end of a fit."""

import math
import textwrap

from lightning_geom.findings.readings import layers
from lightning_geom.measurement.overview import Clock, overview
from lightning_geom.measurement.state import State
from lightning_geom.reporting.locations import Location
from lightning_geom.reporting.tables import short_number

_WIDTH = 110


def _table(state: State) -> list[str]:
    first, last = state.history[0], state.history[-1]
    start, now = overview(first), overview(last)
    lines = [f"Overview at step {first.step} > {last.step}, of {last.features_layer}"]
    for name, value in now.items():
        worst = [layer for layer in layers(last) if last.scalars[layer].get(name) == value][:1]
        where = f"  at {worst[0]}" if worst and name in ("dead_units", "outlier_ratio") else ""
        lines.append(
            f"  {name:<23}{short_number(start.get(name, math.nan)):>9} > {short_number(value):<9}{where}".rstrip()
        )
    return lines


def closing_summary(state: State, clock: Clock, report: Location | None, unchecked: str) -> str:
    """`unchecked` says why the training data could not be compared with the probe, if so."""
    if not state.history:
        return "GeometryMonitor has measured nothing. Its warnings say why."
    lines = [*_table(state), "Findings:" if state.findings else "No findings."]
    for finding in state.findings:
        lines += textwrap.wrap(str(finding), _WIDTH, initial_indent="  - ", subsequent_indent="    ")
    if lagging := state.history[-1].lagging:
        lines.append(
            f"From {lagging[0]} on, BatchNorm's running statistics are still mostly their initial values, which spoils "
            "these numbers and your validation. Train longer, or use `torch.optim.swa_utils.update_bn`."
        )
    if unchecked:
        lines.append(f"The training data were not compared with the validation data: {unchecked}")
    lines.append(f"Measuring took {clock.seconds:.1f} s, {clock.share:.1%} of this fit.")
    return "\n".join([*lines, f"Report: {report}"] if report else lines)
