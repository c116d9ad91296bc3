"""Learning from a LightningModule's own step which modules it runs on the data.

The step runs once, defused. If it only chains modules on tensors of the batch, those modules are
called directly from then on. Otherwise each pass runs the step itself, up to the last module of interest.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_geom._errors import ProbeError
from lightning_geom.probing.batches import map_tensors, primary, tensors
from lightning_geom.probing.calling import Caller, direct
from lightning_geom.probing.guard import overridden
from lightning_geom.probing.names import Selector, clean_name, has_weights, hookable_modules, matches

_TEACHER = re.compile(r"teacher|target|momentum|(^|[._])ema($|[._])")


class _Stop(BaseException):
    """Leaves the step early. It is no `Exception`, so that the user's handlers let it pass."""


@dataclass
class _Call:
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return tensors([*self.args, *self.kwargs.values()])


def own_steps(model: nn.Module) -> list[str]:
    names = ("validation_step", "training_step", "test_step")
    owners = {name: next((cls for cls in type(model).__mro__ if name in vars(cls)), None) for name in names}
    return [name for name, owner in owners.items() if owner is not None and owner.__name__ != "LightningModule"]


@contextmanager
def _defused(model: Any) -> Iterator[None]:
    def inert(real: Callable[..., Any]) -> Callable[..., Any]:
        def fake(*args: Any, **kwargs: Any) -> Any:
            found = real(*args, **kwargs)
            return [MagicMock() for _ in found] if isinstance(found, list) else found and MagicMock()

        return fake

    silenced = ("manual_backward", "toggle_optimizer", "untoggle_optimizer", "clip_gradients", "print")
    fakes: dict[str, Any] = {name: MagicMock() for name in silenced}
    fakes |= {name: inert(getattr(model, name)) for name in ("optimizers", "lr_schedulers") if hasattr(model, name)}
    with overridden(model, **fakes):
        yield


def _run_step(
    model: nn.Module,
    step: str,
    batch: Any,
    before: Callable[[int, _Call], None],
    after: Callable[[int, Any], None],
) -> None:
    """Run a step until a loss or metric, reporting the module calls that the step itself makes."""
    depth, number = 0, -1

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth, number
        if depth == 0:
            if isinstance(module, Metric):
                raise _Stop
            number += 1
            before(number, _Call(name, module, args, kwargs))
        depth += 1

    def leave(_module: nn.Module, _args: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        if depth == 0:
            after(number, output)

    with ExitStack() as stack:
        stack.enter_context(_defused(model))
        for name, module in hookable_modules(model).items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        method = getattr(model, step)
        # Batch number 1, since steps often save pictures of batch 0.
        count = len(inspect.signature(getattr(type(model), step)).parameters) - 1
        with suppress(_Stop):
            method(*(batch, 1, 0)[: min(count, 3 if step != "training_step" else 2)])


def _same_values(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.numel() == b.numel() and torch.equal(a.flatten(), b.flatten().to(a))


def _leaf_of(value: Tensor, leaves: list[Tensor]) -> int | None:
    """The batch tensor that `value` is, reshaped or cast, or starts with, as stacked views do."""
    for number, leaf in sorted(enumerate(leaves), key=lambda entry: entry[1] is not value):
        if _same_values(value, leaf) or (value.ndim > 1 and leaf.ndim > 1 and _same_values(value[: len(leaf)], leaf)):
            return number
    return None


def _shaped_like(value: Tensor, example: Tensor) -> Tensor:
    value = value.to(example.dtype)
    return value if value.ndim == example.ndim else value.reshape(-1, *example.shape[1:])


def _chain(calls: list[_Call], leaves: list[Tensor]) -> Callable[[Any], None] | None:
    """A function that repeats `calls` without the step, if nothing but reshaping lies between them."""
    first, rest = calls[0], calls[1:]
    arguments: dict[Any, Any] = dict(enumerate(first.args)) | first.kwargs
    origins = {key: _leaf_of(value, leaves) for key, value in arguments.items() if isinstance(value, Tensor)}
    constants = {key: value for key, value in arguments.items() if key not in origins}
    if None in origins.values() or not all(isinstance(value, bool | str | None) for value in constants.values()):
        return None
    for key, origin in origins.items():
        # A reshape that keeps the rank may have moved the batch axis.
        leaf = leaves[origin or 0]
        if arguments[key].ndim == leaf.ndim and arguments[key].shape[1:] != leaf.shape[1:]:
            return None
    for previous, call in zip(calls, rest, strict=False):
        if call.kwargs or len(call.args) != 1 or not isinstance(call.args[0], Tensor):
            return None
        if not _same_values(call.args[0], previous.output):
            return None
        if previous.output is not None and call.args[0].ndim == previous.output.ndim:
            if call.args[0].shape != previous.output.shape:
                return None
    examples = {key: arguments[key][:0].clone() if arguments[key].ndim else arguments[key] for key in origins}
    links = [(call.module, call.args[0][:0].clone()) for call in rest]
    module, positions = first.module, len(first.args)

    def repeat(batch: Any) -> None:
        own = tensors(primary(batch))
        values = constants | {key: _shaped_like(own[origin or 0], examples[key]) for key, origin in origins.items()}
        args = [values.pop(position) for position in range(positions)]
        output = module(*args, **values)
        for link, example in links:
            output = link(_shaped_like(tensors(output)[0], example))

    return repeat


def _data_path(
    calls: list[_Call], leaves: list[Tensor], foreign: list[Tensor], layers: Sequence[Selector]
) -> list[int]:
    """A call of a module with weights on the batch's data, and the calls that carry on from it."""

    def takes_data(number: int) -> bool:
        inputs = calls[number].inputs
        if any(value.ndim > 1 and _leaf_of(value, leaves) is not None for value in inputs):
            return True
        # Else accept a processed copy: it has the data's size, and no network made it.
        made = [call.output for call in calls[:number] if has_weights(call.module)]
        sizes = {leaf.numel() for leaf in leaves if leaf.ndim > 1}
        return any(v.numel() in sizes and not any(_same_values(v, other) for other in made + foreign) for v in inputs)

    def unlikely(number: int) -> tuple[bool, bool]:
        """Of several such calls, prefer one that holds a requested layer, then one that is no teacher."""
        call = calls[number]
        inside = call.module.named_modules(prefix=call.name)
        wanted = any(matches(selector, clean_name(name), module) for name, module in inside for selector in layers)
        return not wanted, bool(_TEACHER.search(call.name)) or not any(
            p.requires_grad for p in call.module.parameters()
        )

    weighted = [number for number, call in enumerate(calls) if has_weights(call.module)]
    path = sorted(filter(takes_data, weighted), key=unlikely)[:1]
    if not path:
        return path
    for number in range(path[0] + 1, weighted[-1] + 1):
        call = calls[number]
        if any(call.module is earlier.module for earlier in calls[:number]) and number in weighted:
            continue
        if any(value.ndim > 1 and _leaf_of(value, leaves + foreign) is not None for value in call.inputs[:1]):
            break  # A teacher or a second tower starts again from the data.
        path.append(number)
    return path


def step_caller(model: nn.Module, step: str, layers: Sequence[Selector], batch: Any) -> Caller:
    """Watch `step` on `batch`. Use inside `undisturbed` and `scratch_weights`."""
    leaves = [leaf.clone() for leaf in tensors(primary(batch))]
    foreign = [leaf.clone() for leaf in tensors(batch)[len(leaves) :]]
    calls: list[_Call] = []

    copies = {id(original): leaf for original, leaf in zip(tensors(primary(batch)), leaves, strict=True)}

    def keep(tensor: Tensor) -> Tensor:
        # Two tensors of a small batch can be equal by chance, as token ids and their labels are without padding.
        return copies[id(tensor)] if _same_values(tensor, copies.get(id(tensor))) else tensor.clone()

    def note(_: int, call: _Call) -> None:
        call.args, call.kwargs = map_tensors((call.args, call.kwargs), keep)
        calls.append(call)

    def note_output(number: int, output: Any) -> None:
        calls[number].output = next((tensor.clone() for tensor in tensors(output)), None)

    failure: Exception = ProbeError("it calls no module with weights on the batch's data")
    try:
        _run_step(model, step, batch, note, note_output)
    except Exception as error:
        # Late failures are expected, such as `backward()` without gradients.
        failure = error
    path = _data_path([call for call in calls if call.output is not None], leaves, foreign, layers)
    if not path:
        raise failure
    names = ", ".join(clean_name(calls[number].name) or "forward" for number in path)
    if (repeat := _chain([calls[number] for number in path], leaves)) is not None:
        return direct(repeat, f"{names}, called as in {step}")

    def run(batch: Any, listen: Callable[[], None]) -> None:
        def before(number: int, _: _Call) -> None:
            if number == path[0]:
                listen()

        def after(number: int, _: Any) -> None:
            if number == path[-1]:
                raise _Stop

        _run_step(model, step, batch, before, after)

    return Caller(run, f"{names}, by running {step} that far", runs_step=True)
