"""Choosing the class labels among the parts of a batch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning_geom._errors import Note, ProbeError
from lightning_geom.functional._labels import class_labels
from lightning_geom.probing.samples.batches import label_columns

LabelFn = Callable[[Any], Any]
Columns = dict[Any, list[Any]]


_NONE = "none, so class quantities are left out (`label_fn` can name them)"
# One output can score this many ordered classes, as in ratings, but hardly more.
_ORDERED_CLASSES = 20


@dataclass
class LabelUse:
    """What the user's computation was seen to do with each candidate, by its name or position in the batch."""

    as_classes: set[Any] = field(default_factory=set)  # The target of a classification loss.
    as_numbers: set[Any] = field(default_factory=set)  # Lengths, or the target of a regression.
    as_inputs: set[Any] = field(default_factory=set)
    reaches: dict[Any, str] = field(default_factory=dict)  # The first measured layer that is computed from it.
    outputs: int | None = None  # The width of the head, if no loss was seen.


@dataclass
class LabelChoice:
    """`column` is the best candidate, and `classes` the same if it can be used."""

    description: str
    column: list[Any] | None = None
    classes: list[Any] | None = None
    notes: list[Note] = field(default_factory=list)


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


def _candidates(whole: Columns, use: LabelUse) -> list[Any]:
    if confirmed := [name for name in whole if name in use.as_classes or name == "label_fn"]:
        return confirmed
    # Two values are classes whatever the loss.
    names = [n for n in whole if n not in use.as_inputs and (n not in use.as_numbers or len(set(whole[n])) <= 2)]
    # Where no value repeats, these are sample numbers or file names. A tiny probe cannot show that.
    if len(names) > 1 or (names and isinstance(names[0], int) and len(whole[names[0]]) >= 16):
        names = [name for name in names if len(set(whole[name])) < len(whole[name])]
    return names


def could_hold_labels(columns: Columns, use: LabelUse) -> bool:
    """Whether one batch leaves a candidate. Its values may all differ by chance, so they are counted twice."""
    return bool(_candidates({name: column * 2 for name, column in columns.items()}, use))


def _look_like_numbers(column: list[Any], use: LabelUse) -> bool:
    sizes = Counter(column)
    if isinstance(column[0], str) or len(sizes) <= _ORDERED_CLASSES:
        return False
    return use.outputs == 1 or 2 * sum(size == 1 for size in sizes.values()) > len(column)


def choose_labels(batches: list[Columns], use: LabelUse | None = None, size: int | None = None) -> LabelChoice:
    """Decide on the whole probe, since a single batch cannot tell classes from sample numbers."""
    use = use or LabelUse()
    common = [name for name in batches[0] if all(name in columns for columns in batches)]
    whole = {name: [label for columns in batches for label in columns[name]][:size] for name in common}
    names = _candidates(whole, use)
    if not names:
        return LabelChoice(_NONE)
    name, column = names[0], whole[names[0]]
    if any(whole[other] != column for other in names):
        options = " and ".join(f"batch[{name!r}]" for name in names)
        fault = f"{options} could each be the class labels, so class quantities are left out. Choose with `label_fn`."
        return LabelChoice("unclear", notes=[Note(fault, is_fault=True)])

    origin, count = "`label_fn`" if name == "label_fn" else f"batch[{name!r}]", len(set(column))
    if count == 1:
        warning = (
            f"The probe holds one class, {column[0]!r}, so class quantities are left out. "
            "If the data are sorted by class, pass a `probe` that is drawn from all of them."
        )
        return LabelChoice(f"{origin}, one class", column, notes=[Note(warning)])
    if name != "label_fn" and name not in use.as_classes and _look_like_numbers(column, use):
        warning = (
            f"{origin} has {count} values in {len(column)} samples and looks like a number to predict, so class "
            "quantities are left out. If these are classes, name them with `label_fn`."
        )
        return LabelChoice(_NONE, column, notes=[Note(warning)])
    choice = LabelChoice(f"{origin}, {count} classes", column, column)
    if -100 in column:
        fault = "The label -100 counts as a class here. If it marks unlabelled samples, pass data without them."
        choice.notes.append(Note(fault, is_fault=True))
    if name in use.reaches:
        warning = (
            f"The model is given the labels, {origin}, so class quantities from {use.reaches[name]} on show that and "
            "not only what it finds in the data. A `forward_fn` that gives every sample the same label avoids this."
        )
        choice.notes.append(Note(warning))
    return choice
