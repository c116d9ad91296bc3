"""Working out how to run a model on a batch."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from lightning_geom.probing.batches import LABEL_NAMES, fields, label_columns, main_field, primary, tensors

ForwardFn = Callable[[Any, Any], Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_TOKENIZER_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "pixel_values", "input_values")


@dataclass
class Caller:
    """`run(batch, listen)` runs the model, and calls `listen()` where the pass to be measured begins."""

    run: Callable[[Any, Callable[[], None]], Any]
    description: str
    runs_step: bool = False


def direct(call: Callable[[Any], Any], description: str) -> Caller:
    def run(batch: Any, listen: Callable[[], None]) -> None:
        listen()
        call(batch)

    return Caller(run, description)


def has_forward(model: nn.Module) -> bool:
    owner = next((cls for cls in type(model).__mro__ if "forward" in vars(cls)), nn.Module)
    return owner is not nn.Module and owner.__name__ != "LightningModule"


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """The parameters of the class's `forward`, which compiling and patching leave alone."""
    try:
        return list(inspect.signature(type(module).forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):  # TorchScript has no Python signature.
        return [inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)]


def _by_names(model: nn.Module, names: list[str]) -> Caller:
    def call(batch: Any) -> None:
        parts = fields(primary(batch))
        model(**{name: parts[name] for name in names})

    return direct(call, f"forward({', '.join(f'{name}=...' for name in names)})")


def _by_position(model: nn.Module, keys: list[Any]) -> Caller:
    def call(batch: Any) -> None:
        parts = fields(primary(batch))
        model(*(parts[key] for key in keys))

    return direct(call, f"forward({', '.join(f'batch[{key!r}]' for key in keys)})")


def _first_view(model: nn.Module, batch: Any) -> None:
    model(tensors(main_field(primary(batch)))[0])


def forward_callers(model: nn.Module, batch: Any) -> Iterator[Caller | None]:
    """Ways to call `forward`, likeliest first. None marks the point after which they are guesses."""
    if not has_forward(model):
        yield None
        return
    parts, parameters = fields(primary(batch)), forward_parameters(model)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    required = [name for name, p in named.items() if p.default is p.empty]
    whole = direct(model, "forward(batch)")
    if not parts or required == ["batch"]:
        yield whole
    main = main_field(primary(batch))
    main_keys = [key for key, value in parts.items() if value is main][:1]
    labels = set(label_columns(batch)) | set(LABEL_NAMES)
    inputs = [key for key, value in parts.items() if key not in labels and tensors(value)]
    matched = [name for name in named if name in parts and (name not in labels or name in required)]
    if matched and set(required) <= set(matched):
        yield _by_names(model, matched)
    elif not required and any(p.kind is p.VAR_KEYWORD for p in parameters):
        if known := [key for key in _TOKENIZER_KEYS if key in parts]:
            yield _by_names(model, known)
    # A part is surely the whole input if it is the only one, or if it leads a tuple and `forward` takes one thing.
    only_input = len(inputs) == 1 and len(parts) <= 2
    sure = main_keys and (only_input or (len(parameters) == 1 and (len(inputs) == 1 or main_keys == [0])))
    if sure:
        yield _by_position(model, main_keys)
        if isinstance(main, list | tuple):
            yield direct(partial(_first_view, model), "forward(first view)")
    yield None
    if 0 in parts:
        for count in range(min(len(parts), max(len(inputs), len(required))), 0, -1):
            yield _by_position(model, list(range(count)))
    elif main_keys and len(inputs) == 1:
        yield _by_position(model, main_keys)
    if parts:
        yield whole
