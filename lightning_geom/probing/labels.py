"""Choosing the class labels among the parts of a batch."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from lightning_geom._errors import ProbeError
from lightning_geom.functional._labels import class_labels
from lightning_geom.probing.batches import label_columns

LabelFn = Callable[[Any], Any]
Columns = dict[Any, list[Any]]


@dataclass
class LabelChoice:
    classes: list[Any] | None
    description: str
    doubt: str | None = None


def read_columns(batch: Any, count: int, label_fn: LabelFn | None) -> Columns:
    if label_fn is None:
        return {name: column for name, column in label_columns(batch).items() if len(column) == count}
    value = label_fn(batch)
    if value is None:
        return {}
    classes = class_labels(value)
    if classes is None or len(classes) != count:
        found = f"{value.dtype} of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise ProbeError(
            f"`label_fn` must give integers or strings of shape ({count},), or one-hot rows, but it gave {found}."
        )
    return {"label_fn": classes}


def choose_labels(batches: list[Columns], model_inputs: Container[int] = ()) -> LabelChoice:
    """Decide on the whole probe, since a single batch cannot tell classes from sample numbers."""
    names = [name for name in batches[0] if name not in model_inputs and all(name in columns for columns in batches)]
    whole = {name: [label for columns in batches for label in columns[name]] for name in names}
    # Where no value repeats, these are sample numbers or file names. A tiny probe cannot show that.
    if len(names) > 1 or (names and isinstance(names[0], int) and len(whole[names[0]]) >= 16):
        names = [name for name in names if len(set(whole[name])) < len(whole[name])]
    if not names:
        return LabelChoice(None, "none found, so class quantities are left out (`label_fn` can name them)")
    if any(whole[name] != whole[names[0]] for name in names):
        options = " and ".join(f"batch[{name!r}]" for name in names)
        doubt = f"{options} could each be the class labels, so class quantities are left out. Choose with `label_fn`."
        return LabelChoice(None, "unclear", doubt)
    classes = whole[names[0]]
    origin = "`label_fn`" if names[0] == "label_fn" else f"batch[{names[0]!r}]"
    ignored = "The label -100 counts as a class here. If it marks unlabelled samples, pass data without them."
    return LabelChoice(classes, f"{origin}, {len(set(classes))} classes", ignored if -100 in classes else None)
