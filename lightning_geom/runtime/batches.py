"""Looking into batches and outputs of any structure."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_geom._errors import ProbeError
from lightning_geom.functional._labels import class_labels

LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "classes", "class_id", "class_idx", "cls")
_CHANNELS = (1, 3, 4)


def _is_column(value: Any) -> bool:
    """Return whether `value` is a list of plain values, one for each sample, as collating strings gives."""
    return isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value)


def fields(value: Any) -> dict[Any, Any]:
    """Return the direct parts of a container, by name or by position. Anything else has none."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, Tensor | str | type) or _is_column(value):
        return {}
    if callable(value):
        # A graph can be called too, but unlike a function or a module it lists its contents.
        return dict(value.to_dict()) if hasattr(type(value), "to_dict") else {}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    parts = fields(value)
    if not parts:
        yield value
    elif depth > 0:
        for part in parts.values():
            yield from _leaves(part, depth - 1)


def keyed_tensors(value: Any, depth: int = 6) -> list[tuple[tuple[Any, ...], Tensor]]:
    """Return the tensors in `value`, each with the keys or positions that lead to it."""
    if isinstance(value, Tensor):
        return [((), value)]
    parts = fields(value) if depth else {}
    return [((key, *keys), tensor) for key, part in parts.items() for keys, tensor in keyed_tensors(part, depth - 1)]


def tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`. Those of a batch are its fields, which are numbered in this order."""
    return [tensor for _, tensor in keyed_tensors(value)]


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a deep copy in which each tensor is replaced, whatever holds it."""
    originals = tensors(batch)
    changed = {id(tensor): change(tensor) for tensor in originals}
    copied = copy.deepcopy(batch, dict(changed))
    for original, found in zip(originals, tensors(copied), strict=False):
        if found is not changed[id(original)]:  # Its container copies itself in its own way.
            found.data = changed[id(original)]
    return copied


def is_plain(value: Any) -> bool:
    """Return whether `value` holds only builtins and tensors, as `weights_only=True` demands."""
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (Tensor, str, int, float, bool, type(None))


def host_copy(batch: Any) -> Any:
    return map_tensors(batch, lambda tensor: tensor.detach().to("cpu", copy=True))


def move_tensors(batch: Any, device: torch.device, dtype: torch.dtype | None, staying: Container[int]) -> Any:
    """Return a copy with floats of `dtype`, and all tensors on `device` but those whose number is in `staying`."""
    unmoved = {id(tensor) for number, tensor in enumerate(tensors(batch)) if number in staying}

    def move(tensor: Tensor) -> Tensor:
        target = tensor.device if id(tensor) in unmoved else device
        return tensor.to(target, dtype if tensor.is_floating_point() else None)

    return map_tensors(batch, move)


def primary(batch: Any) -> Any:
    """Return the first loader's batch if this is the combined batch of several loaders, and else the batch."""
    parts = list(fields(batch).values())
    return primary(parts[0]) if parts and all(fields(part) for part in parts) else batch


def is_mask_name(name: Any) -> bool:
    return str(name).endswith("mask")


def main_field(batch: Any) -> Any:
    """Return the part of a batch that most likely is the model's input."""
    parts = fields(batch)
    inputs = [v for name, v in parts.items() if name not in LABEL_NAMES and not is_mask_name(name) and tensors(v)]
    first = next(iter(parts.values()), batch)
    are_labels = all(isinstance(v, Tensor) and v.ndim == 1 and not v.is_floating_point() for v in inputs)
    if are_labels and _is_column(first) and all(isinstance(item, str) for item in first):
        return first  # Texts, which the step or a hook turns into tensors.
    # A vector beside a matrix is an index or a weight.
    return max(inputs, key=lambda v: tensors(v)[0].ndim > 1, default=first)


def label_fields(batch: Any) -> dict[Any, Any]:
    """Return the parts of a batch whose place or name allows them to be the labels, by position or name."""
    parts = fields(primary(batch))
    main = main_field(primary(batch))
    positional = isinstance(primary(batch), list | tuple) and 0 in parts
    found: dict[Any, Any] = {}
    for name, value in parts.items():
        if value is not main and (positional or name in LABEL_NAMES):
            found |= {k: value[k] for k in LABEL_NAMES if k in value} if isinstance(value, Mapping) else {name: value}
    return found


def label_columns(batch: Any) -> dict[Any, list[Any]]:
    """Return those `label_fields` that could be classes, as lists."""
    columns = {name: class_labels(value) for name, value in label_fields(batch).items()}
    return {name: classes for name, classes in columns.items() if classes is not None}


def sample_axes(shapes: Sequence[Sequence[int]], counts: Sequence[int]) -> list[int]:
    """Return the leading axes that have one entry per sample, in batches of these sizes."""
    pairs = list(zip(shapes, counts, strict=True))
    return [axis for axis in (0, 1) if all(tuple(shape[axis : axis + 1]) == (count,) for shape, count in pairs)]


def assigns_nodes(tensor: Tensor, count: int) -> bool:
    """Return whether `tensor` says, for each node or point of `count` joined samples, which sample it belongs to."""
    if tensor.ndim != 1 or tensor.dtype != torch.long or tensor.layout != torch.strided or len(tensor) <= count:
        return False
    return tensor.unique_consecutive().tolist() == list(range(count))


def _is_image_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(item, Tensor) and item.ndim == 3 for item in value)


def image_lists(batch: Any, count: int) -> list[Sequence[Tensor]]:
    """Return the parts of a batch that could be a list of its `count` images, as detectors take them."""
    return [part for part in (*fields(batch).values(), batch) if _is_image_list(part) and len(part) == count]


def _count_listed_images(batch: Any) -> int | None:
    """Return the length of a list of images, if the batch has a list of targets or labels that is as long."""
    parts = list(fields(batch).values())
    for images in filter(_is_image_list, parts):
        targets = [
            part for part in parts if isinstance(part, list | tuple) and all(isinstance(t, Mapping) for t in part)
        ]
        labels = [column for column in map(class_labels, parts) if column is not None and len(column) != len(images[0])]
        if any(len(column) == len(images) for column in (*targets, *labels)):
            return len(images)
    return None


def count_collated(batch: Any, items: int) -> int:
    """Return the number of samples that collating `items` items gave. An item may hold several crops, or be dropped."""
    if image_lists(batch, items) and len(image_lists(batch, items)[0][0]) in _CHANNELS:
        return items
    leaves = list(_leaves(primary(batch)))
    arrays = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
    sizes = {len(leaf) for leaf in arrays} | {len(leaf) for leaf in leaves if _is_column(leaf)}
    is_sequence_first = all(array.shape[1:2] == (items,) for array in arrays)
    if items in sizes or is_sequence_first or any(assigns_nodes(array, items) for array in arrays):
        return items
    main = [tensor for tensor in tensors(main_field(primary(batch))) if tensor.ndim]
    return len(main[0]) if main else items


def is_sequence(tensor: Tensor) -> bool:
    return tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())


def count_samples(batch: Any) -> int:
    """Return the number of samples in a batch that we did not collate ourselves."""
    if (images := _count_listed_images(batch)) is not None:
        return images
    main = main_field(primary(batch))
    labels = next(iter(label_columns(batch).values()), None)
    shapes = [tensor.shape for tensor in tensors(main) if tensor.ndim]
    if not shapes:
        if _is_column(main) and len(main):
            return len(main)
        raise ProbeError(
            f"Found no tensor of samples in a batch of type {type(batch).__name__}. "
            "Give tensors such as `(x, y)`, a Dataset or a DataLoader. `torch.as_tensor` converts an array."
        )
    shape = shapes[0]
    if labels is None or len(labels) == shape[0]:
        return shape[0]
    are_graphs = any(assigns_nodes(tensor, len(labels)) for tensor in tensors(primary(batch)))
    if are_graphs or (is_sequence(tensors(main)[0]) and shape[1] == len(labels)):
        return len(labels)
    raise ProbeError(
        f"The inputs have shape {tuple(shape)} and the labels have shape ({len(labels)},). Give one label per sample."
    )


def select(batch: Any, count: int, rows: list[int], share_host_memory: bool = False) -> Any:
    """Return a copy of a batch of `count` samples that holds only `rows`."""
    if _count_listed_images(batch) == count:
        lists = [part for part in fields(batch).values() if isinstance(part, list | tuple) and len(part) == count]
        vectors = [part for part in fields(batch).values() if isinstance(part, Tensor) and part.shape[:1] == (count,)]
        picked: dict[int, Any] = {id(part): host_copy([part[row] for row in rows]) for part in lists}
        return copy.deepcopy(batch, picked | {id(part): part[rows] for part in vectors})
    is_run = rows == list(range(rows[0], rows[0] + len(rows)))
    if isinstance(batch, Mapping) and getattr(batch, "shape", None):  # It has a batch axis of its own.
        return batch[torch.tensor(rows, device="cpu")]
    chosen: dict[int, Any] = {}
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor):
            axis = next((axis for axis, size in enumerate(leaf.shape[:2]) if size == count), None)
            if share_host_memory and is_run and axis == 0 and leaf.is_cpu:
                chosen[id(leaf)] = leaf.detach().narrow(0, rows[0], len(rows))
                continue
            index = torch.tensor(rows, device=leaf.device)
            chosen[id(leaf)] = leaf.detach().clone() if axis is None else leaf.detach().index_select(axis, index)
        elif (_is_column(leaf) or getattr(leaf, "ndim", 0) > 0) and len(leaf) == count:
            chosen[id(leaf)] = [leaf[row] for row in rows] if _is_column(leaf) else leaf[rows]
    return copy.deepcopy(batch, chosen)


@dataclass
class Batch:
    """A stored batch of `count` samples.

    Attributes:
        rows: If given, the samples are picked at these rows from the `total` samples of `data`, on each use.
        transferred: Whether it was copied on its way to the model, after any batch hooks.
        on_host: Its tensors, by number, that those hooks did not move to the device.
        unreadable: By row, why a sample could not be read. Another sample stands in its place.
    """

    data: Any
    count: int
    rows: list[int] | None = None
    total: int = 0
    transferred: bool = False
    on_host: frozenset[int] = frozenset()
    unreadable: Mapping[int, str] = dataclasses.field(default_factory=dict)

    def load(self, share_host_memory: bool = False) -> Any:
        """Return a private copy, since hooks and models may work in place. A move to a GPU can stand in for it."""
        if self.rows is not None:
            return select(self.data, self.total, self.rows, share_host_memory)
        if share_host_memory and all(tensor.is_cpu for tensor in tensors(self.data)):
            return map_tensors(self.data, Tensor.detach)
        return host_copy(self.data)

    @property
    def bytes(self) -> int:
        """The size of the arrays that it holds of its own."""
        own = _leaves(self.data) if self.rows is None else []
        arrays = [leaf for leaf in own if isinstance(leaf, Tensor | np.ndarray)]
        return sum(array.nbytes for array in arrays if getattr(array, "layout", torch.strided) == torch.strided)

    def compact(self) -> "Batch":
        """Return the same samples, in host memory and without the data that they were picked from."""
        return dataclasses.replace(self, data=host_copy(self.load()), rows=None, total=0)

    def sample(self, row: int) -> "Batch":
        """Return a batch of one of its samples."""
        if self.rows is None:
            return dataclasses.replace(self, count=1, rows=[row], total=self.count)
        return dataclasses.replace(self, count=1, rows=[self.rows[row]])

    def as_plain(self) -> list[Any]:
        """Return a batch that was copied from training as builtins and tensors, for `from_plain`."""
        return [self.data, self.count, sorted(self.on_host)]

    @classmethod
    def from_plain(cls, data: Any, count: int, on_host: Sequence[int] = ()) -> "Batch":
        return cls(data, count, transferred=True, on_host=frozenset(on_host))
