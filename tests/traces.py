"""Hand-made `Trials`, for tests of planning that run no model.

A test gives `trials_of` the parts of a model and a step. The modules only describe: a container calls its children in
order, an `nn.Linear` sets the last axis, and any other module keeps the shape. No `forward` is ever called.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, replace

import torch
from torch import nn

from lightning_geom.probing.planning.lineage import Lineage, merge
from lightning_geom.probing.planning.teachers import modules_without_gradient
from lightning_geom.probing.planning.trace import (
    Call,
    Comparison,
    Field,
    Inspection,
    Observations,
    Response,
    Trace,
    Value,
)
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import CallId, Place
from lightning_geom.probing.reading.taps import Operation
from lightning_geom.runtime.passes import Caller


def chain(**parts):
    return nn.Sequential(OrderedDict(parts))


class Block(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


@dataclass(frozen=True)
class Described(Value):
    """A tensor, with what experiments would show of it.

    Attributes:
        owners: For each position along `axis`, the sample that moves it. Empty if no sample does.
        gradient: The bits of the modules that a gradient from here would reach.
    """

    owners: tuple[int, ...] = ()
    axis: int = 0
    is_random: bool = False
    gradient: int = 0

    def response(self):
        changes = {}
        for sample in set(self.owners):
            moved = torch.zeros(self.shape[:2])
            moved.movedim(self.axis, 0)[torch.tensor(self.owners) == sample] = 1
            changes[sample] = moved.sum(1), moved.sum(0)
        return Response(changes, self.is_random)


class Run:
    """One pass over `count` samples, which a step describes. Its batch has the float field `x` of width 8."""

    def __init__(self, modules, count):
        self.count = count
        self._modules = modules
        self._weighted = tuple(name for name, module in modules.items() if isinstance(module, nn.Linear))
        self._clock, self._identities, self._top = itertools.count(1), itertools.count(), 0
        self._calls, self._entries, self._fields, self._labels = {}, {}, [], {}
        self._observed, self._inspection = Observations(), Inspection()
        self._in_loss = self._with_gradient = 0
        self.x = self.field(8)

    def _new(self, shape, lineage, **facts):
        return Described(shape, torch.float32, lineage, (next(self._identities),), **facts)

    def field(self, *sample_shape):
        """Add a tensor to the batch. One with a single value for each sample is in a label's place."""
        number, shape = len(self._fields), (self.count, *sample_shape)
        own = frozenset([number])
        value = self._new(shape, Lineage(own, own), owners=tuple(range(self.count)))
        self._fields.append(Field(torch.zeros(shape), str(number), f"batch[{number}]", value.identity))
        if not sample_shape:
            self._labels[number] = number
        return value

    def noise(self, width):
        return self._new((self.count, width), Lineage(is_noise=True), is_random=True)

    def compute(self, *parts, **changes):
        """Return a tensor that the step computes from `parts`. It is like the first, but for `changes`."""
        value = replace(parts[0], identity=(next(self._identities),), is_random=any(x.is_random for x in parts))
        for part in parts:
            value = replace(value, gradient=value.gradient | part.gradient)
        lineage = replace(merge([part.lineage for part in parts]), is_processed=True)
        return replace(value, **{"lineage": lineage, **changes})

    def call(self, name, x, is_top=True):
        """Call the module `name`, which is the whole model if that is empty."""
        module, started = self._modules[name], next(self._clock)
        call_id = CallId(name, sum(earlier.module == name for earlier in self._calls))
        self._top += is_top
        if not x.lineage.entries:
            self._entries.setdefault(x.identity, Place(call_id, "input"))
            x = replace(x, lineage=replace(x.lineage, entries=frozenset([list(self._entries).index(x.identity)])))
        y = x if list(module.children()) else self.compute(x)
        for child, _ in module.named_children():
            y = self.call(f"{name}.{child}".lstrip("."), y, is_top=False)
        if isinstance(module, nn.Linear):
            bit, width = 1 << self._weighted.index(name), module.out_features
            lineage = replace(y.lineage, modules=y.lineage.modules | bit, depth=y.lineage.depth + 1, width=width)
            gradient = y.gradient | (bit if module.weight.requires_grad else 0)
            y = replace(y, shape=(*y.shape[:-1], width), lineage=lineage, gradient=gradient)
        self._calls[call_id] = Call(call_id, started, self._top, is_top, x.lineage.top_calls, x, y, next(self._clock))
        return replace(y, lineage=replace(y.lineage, top_calls=y.lineage.top_calls | {self._top})) if is_top else y

    def loss(self, *outputs):
        """Add a loss on `outputs` that takes no target from the batch."""
        total = self.compute(*outputs)
        self._observed.has_loss = True
        self._in_loss |= total.lineage.modules
        self._with_gradient |= total.gradient

    def compare(self, output, target, kind):
        """Add a loss that compares `output` with a field, as "classes", "binary" labels or "numbers"."""
        self.loss(output)
        if kind == "numbers":
            self._observed.regression_targets |= target.lineage.fields
            self._observed.compared_tensors.add(target.identity)
        else:
            self._observed.class_targets |= target.lineage.fields
        comparison = Comparison(
            operation=Operation(list(self._calls)[-1], kind, 0),
            kind=kind,
            output_argument=0,
            target_argument=1,
            output=output.lineage,
            target=target.lineage,
            output_shape=output.shape,
            target_shape=target.shape,
            target_values=None,
            is_reduced=True,
        )
        self._inspection.comparisons.append(comparison)

    def trace(self):
        return Trace(
            count=self.count,
            calls=self._calls,
            fields=tuple(self._fields),
            main_field=0,
            label_fields=self._labels,
            given_fields=frozenset(),
            entries=tuple(self._entries.values()),
            mask_candidates={},
            carried_state=frozenset(),
            observed=self._observed,
            inspection=self._inspection,
            unreached=(),
            weighted_modules=self._weighted,
            modules_in_loss=self._in_loss,
            modules_with_gradient=self._with_gradient,
        )


def trials_of(step, **parts):
    """Return the trials, on two and on three samples, of a model with these parts. `step` gets a `Run`."""
    modules = dict(chain(**parts).named_modules())
    runs = [Run(modules, count) for count in (2, 3)]
    for run in runs:
        step(run)
    traces = tuple(run.trace() for run in runs)
    places = [Place(call_id, side) for call_id in traces[-1].calls for side in ("input", "output")]
    responses = {place: traces[-1].value(place).response() for place in places}
    caller = Caller(step, "a described step", is_step=True)
    return Trials(caller, modules, (), traces, responses, modules_without_gradient(traces[-1]), ran_to_the_end=False)
