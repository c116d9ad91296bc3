"""What one trial pass showed. These are plain records, which are sent from the first rank to all others."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_geom.probing.planning.activations import Activation
from lightning_geom.probing.planning.lineage import Lineage
from lightning_geom.probing.reading.hooks import CallId, Place
from lightning_geom.probing.reading.taps import Operation

Identity = tuple[int, ...]  # Equal for a tensor, its reshaped views and its copies.

# The names of those `MaskCandidate`s that are not masks by their own name.
TOKEN_IDS = "token ids"
PADDING_INDEX = "padding_idx"
PACKED_LENGTHS = "packed lengths"

NOWHERE = "a layer that no module holds"  # In place of a name in `Inspection.unowned`.


@dataclass(frozen=True)
class Value:
    """A tensor that a module got or returned.

    Attributes:
        is_packed: Whether it was a `PackedSequence`. `shape` is then that of its padded form.
        index: Its number among the activations of an output.
        is_placeholder: Whether it was not computed, since the memory limit had no room for that.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    lineage: Lineage
    identity: Identity
    is_packed: bool = False
    index: int = 0
    is_placeholder: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module. A top call is one that the step makes itself, and not from inside another module.

    Attributes:
        started: When it began, on a clock that ticks at each start and end of a call.
        top: The number of the top call that this is, or is inside of.
        follows: The numbers of the top calls whose results it gets.
        largest_bytes: The size of the largest tensor of the pass, up to the end of this call.
    """

    id: CallId
    started: int
    top: int
    is_top: bool
    follows: frozenset[int]
    input: Value | None
    output: Value | None = None
    finished: int = -1
    largest_bytes: int = 0

    @property
    def module(self) -> str:
        return self.id.module

    @property
    def output_place(self) -> Place:
        return Place(self.id, "output")

    def is_inside(self, other: "Call") -> bool:
        return other.started < self.started and self.finished < other.finished


@dataclass
class MaskCandidate:
    """A tensor of the batch, or an argument of a module, that may say where the padding is.

    Attributes:
        names: The names under which it was seen.
        aligned_entries: Those of the output of the innermost module that got it.
    """

    tensor: Tensor
    names: set[str]
    aligned_entries: frozenset[int] | None = None


@dataclass
class Observations:
    """What a pass did besides computing its layers. Fields are given by their numbers.

    Attributes:
        class_targets: The fields that a classification loss took for classes.
        ignored_labels: The values of `ignore_index` in such losses.
        regression_targets: The fields that were subtracted from a network's output, or that a loss compared it with.
        compared_tensors: The tensors themselves that it was compared with in that way.
        used_as_numbers: The fields that went into any arithmetic with a network's output.
        compared_with: By field, the integers that it was compared with, as token ids are with their padding.
        largest_bytes: The size of the largest tensor that was computed from the batch.
        has_jagged_tensors: Whether some operation gave a nested tensor.
    """

    class_targets: set[int] = field(default_factory=set)
    ignored_labels: set[int] = field(default_factory=set)
    regression_targets: set[int] = field(default_factory=set)
    compared_tensors: set[Identity] = field(default_factory=set)
    used_as_numbers: set[int] = field(default_factory=set)
    compared_with: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    largest_bytes: int = 0
    has_loss: bool = False
    has_jagged_tensors: bool = False
    sorts_samples: bool = False
    uses_collectives: bool = False


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """An operation in which a loss compares a network's output with a target from the batch.

    Attributes:
        output: The lineage of the output, and `target` that of the target.
        output_shape: Without any broadcasting, as is `target_shape`.
        target_values: A copy of a target that is small enough.
        threshold: For two classes, the output above which it predicts class 1.
        is_reduced: Whether all entries count. Otherwise the step may go on to mask some.
        entrance: The operation at which the loss begins, if it needs a certain kind of values: those of `takes`.
    """

    operation: Operation
    kind: Literal["classes", "binary", "numbers"]
    output_argument: int
    target_argument: int
    output: Lineage
    target: Lineage
    output_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    target_values: Tensor | None
    threshold: float | None = None
    ignored_label: int | None = None
    is_reduced: bool = False
    entrance: Operation | None = None
    takes: Literal["logits", "log-probabilities", ""] = ""


@dataclass
class Inspection:
    """What single operations of a pass showed about the model and its loss.

    Attributes:
        pair_shapes: The shapes of the tensors in which some operation ranked, picked or normalised entries.
        dropout_after: The last call before the first dropout on hidden activations.
        unowned: By name, the shape of each trainable matrix that the model does not register.
        fits_weights: Whether the model sets a weight or a buffer from the batch, as an initialisation from data does.
        failure: Why the inspection is incomplete, or "".
    """

    comparisons: list[Comparison] = field(default_factory=list)
    pair_shapes: set[tuple[int, ...]] = field(default_factory=set)
    dropout_after: CallId | None = None
    unowned: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fits_weights: bool = False
    failure: str = ""


@dataclass(frozen=True)
class Field:
    """A tensor of the batch. `name` is its key in the innermost container, and `path` is like `batch[1]['y']`."""

    tensor: Tensor
    name: str
    path: str
    identity: Identity


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One pass over a batch of `count` samples.

    Attributes:
        calls: Every call of a module, in the order in which they finished.
        main_field: The field that most likely is the model's input.
        label_fields: By their key in the batch, the fields whose name or place allows them to be the labels.
        given_fields: The fields that a module with weights got unchanged.
        entries: Where data entered the network.
        mask_candidates: By the call that first got each and the argument's name, or by None and the field's number.
        carried_state: The (module, attribute) pairs that held a row for each sample after the pass.
        unreached: The modules with trainable weights that did not run.
        weighted_modules: The modules for which the bits of `Lineage.modules` stand.
        modules_in_loss: The bits of those that affect a loss.
        modules_with_gradient: The bits of those that would get a gradient from a loss, or else from the outputs.
        activations: Those that are written as functions, if they were looked for.
        failure: What went wrong in a step between two of its calls of modules.
    """

    count: int
    calls: Mapping[CallId, Call]
    fields: tuple[Field, ...]
    main_field: int | None
    label_fields: Mapping[Any, int]
    given_fields: frozenset[int]
    entries: tuple[Place, ...]
    mask_candidates: Mapping[tuple[CallId | None, str | int], MaskCandidate]
    carried_state: frozenset[tuple[str, str]]
    observed: Observations
    inspection: Inspection
    unreached: tuple[str, ...]
    weighted_modules: tuple[str, ...]
    modules_in_loss: int
    modules_with_gradient: int
    activations: tuple[Activation, ...] = ()
    failure: str | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [each.tensor for each in self.fields]

    @property
    def label_vectors(self) -> set[int]:
        """The numbers of the label fields that have one value for each sample."""
        return {number for number in self.label_fields.values() if self.fields[number].tensor.ndim == 1}

    def value(self, place: Place) -> Value | None:
        return getattr(self.calls.get(place.call), place.side, None)

    def time_of(self, place: Place) -> int:
        call = self.calls[place.call]
        return call.finished if place.side == "output" else call.started

    def module_names(self, bits: int) -> list[str]:
        return [name for number, name in enumerate(self.weighted_modules) if bits >> number & 1]


@dataclass
class Response:
    """How one tensor responded when the trial batch or the seed was changed.

    Attributes:
        changes: By changed sample, the squared change at each position of the tensor's first and second axis.
        is_random: Whether it changed with the seed.
        random_rows: Which positions of the first axis did.
        noise: The squared change that rounding alone may give.
        is_unsteady: Whether it changed even with the same seed.
    """

    changes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    is_random: bool = False
    random_rows: Tensor | None = None
    noise: float = 0.0
    is_unsteady: bool = False
