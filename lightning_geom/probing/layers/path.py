"""Which of a step's own calls of modules make up the network that is being trained."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lightning_geom.probing.layers.hooks import Place
from lightning_geom.probing.layers.names import has_weights
from lightning_geom.probing.layers.tracing import Call, Trace, is_teacher


@dataclass(frozen=True)
class Path:
    """The step's calls by number. Teachers, further views and whatever runs on noise are in none of the sets."""

    body: frozenset[int]  # The model's `forward`, or else the first network that gets data with those that follow it.
    heads: frozenset[int]  # What the step runs on the result of `forward`.
    towers: frozenset[int]  # Other networks that start from data.
    views: int = 1  # How often the step starts the body's network on data.

    @property
    def all(self) -> frozenset[int]:
        return self.body | self.heads | self.towers


def _numbers(calls: list[Call]) -> frozenset[int]:
    return frozenset(call.top for call in calls)


def _following(start: Call, calls: list[Call], modules: dict[str, nn.Module]) -> list[Call]:
    """`start` and the calls that carry on from it, up to the last new module with weights."""
    found, length = [start], 1
    for call in calls[calls.index(start) + 1 :]:
        if call.after & {earlier.top for earlier in found}:
            is_new = all(call.site.module != earlier.site.module for earlier in found)
            found.append(call)
            length = len(found) if is_new and has_weights(modules[call.site.module]) else length
    return found[:length]


def find_path(trace: Trace, modules: dict[str, nn.Module], is_data: Callable[[Place], bool], is_step: bool) -> Path:
    tops = [call for call in trace.calls.values() if call.is_top]
    if not is_step:
        return Path(_numbers(tops), frozenset(), frozenset())

    def is_trained(call: Call) -> bool:
        return not is_teacher(call.site.module, modules[call.site.module])

    with_data = {call.top for call in trace.calls.values() if is_data(Place(call.site, "output"))}
    calls = [call for call in tops if call.top in with_data]
    weighted = [call for call in calls if has_weights(modules[call.site.module])] or calls
    starts = [call for call in weighted if not call.after & {other.top for other in weighted}]
    if not starts:
        return Path(frozenset(), frozenset(), frozenset())
    first = next(filter(is_trained, starts), starts[0])
    # Of several views through one network, the labels are surely those of the batch's main input.
    views = [call for call in starts if call.site.module == first.site.module]
    main = [call for call in views if call.output and trace.main_field in call.output.lineage.fields]
    unchanged = [call for call in main if call.input and not call.input.lineage.is_processed]
    first = [*unchanged, *main, first][0]
    body, heads = _following(first, calls, modules), []
    if first.site.module == "":
        later = [call for call in body[1:] if call.site.module]
        body, heads = [first], [c for c in later if is_trained(c) or not has_weights(modules[c.site.module])]

    towers: list[Call] = []
    for start in filter(is_trained, starts):
        taken = {call.top for call in (*body, *heads, *towers)}
        shown = {call.site.module for call in trace.calls.values() if call.top in taken}
        if start.site.module not in shown:
            towers += [call for call in _following(start, calls, modules) if call.top not in taken]
    return Path(_numbers(body), _numbers(heads), _numbers(towers), len(views))
