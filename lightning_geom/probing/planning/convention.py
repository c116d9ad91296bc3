"""The usual ways to hand a batch to `forward`, for a model that has no working step of its own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from lightning_geom.probing.reading.hooks import forward_parameters
from lightning_geom.runtime.batches import LABEL_NAMES, fields, label_columns, main_field, primary, tensors
from lightning_geom.runtime.passes import Caller


def _by_names(model: nn.Module, names: list[str]) -> Caller:
    def call(batch: Any) -> None:
        parts = fields(primary(batch))
        model(**{name: parts[name] for name in names})

    return Caller(call, f"forward({', '.join(f'{name}=...' for name in names)})")


def _by_position(model: nn.Module, keys: list[Any]) -> Caller:
    def call(batch: Any) -> None:
        parts = fields(primary(batch))
        model(*(parts[key] for key in keys))

    return Caller(call, f"forward({', '.join(f'batch[{key!r}]' for key in keys)})")


def _first_view(model: nn.Module, batch: Any) -> None:
    model(tensors(main_field(primary(batch)))[0])


def _callers(model: nn.Module, batch: Any) -> Iterator[Caller]:
    parts = fields(primary(batch))
    parameters = forward_parameters(model)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    required = [name for name, p in named.items() if p.default is p.empty]
    whole = Caller(model, "forward(batch)")
    if not parts or required == ["batch"]:
        yield whole

    labels = set(label_columns(batch)) | set(LABEL_NAMES)
    given = [name for name in parts if isinstance(name, str) and (name not in labels or name in required)]
    matched = [name for name in named if name in given]
    choices = [matched]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        # A wrapper, such as PEFT's, passes further inputs on. If one is refused, those that some part names still go.
        of_parts = {p.name for module in model.modules() for p in forward_parameters(module)}
        further = [name for name in given if name not in named]
        choices = [[*matched, *further], [*matched, *(name for name in further if name in of_parts)], matched]
    # Some models need the labels, as T5 does for its decoder.
    choices.append([*choices[0], *(name for name in named if name in parts and name not in matched)])
    if choices[0] and set(required) <= set(matched):
        yield from (_by_names(model, names) for names in choices if names)

    main = main_field(primary(batch))
    main_keys = [key for key, value in parts.items() if value is main][:1]
    inputs = [key for key, value in parts.items() if key not in labels and tensors(value)]
    is_only_input = len(inputs) == 1 and (len(parts) <= 2 or len(parameters) == 1 or 0 not in parts)
    if main_keys and (is_only_input or (len(parameters) == 1 and main_keys == [0])):
        yield _by_position(model, main_keys)
        if isinstance(main, list | tuple):
            yield Caller(partial(_first_view, model), "forward(first view)")
    if 0 in parts:
        for count in range(min(len(parts), max(len(inputs), len(required))), 0, -1):
            yield _by_position(model, list(range(count)))
    yield whole


def forward_callers(model: nn.Module, batch: Any) -> list[Caller]:
    """Return the ways to call `forward` on this batch, the likeliest first.

    Named parts go to the arguments of those names, a tuple's leading entries go in order, or else all of it.
    """
    return list({caller.description: caller for caller in _callers(model, batch)}.values())
