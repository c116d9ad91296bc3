"""Following the data flow of a trial pass: each operation hands a `Lineage` from its inputs to its outputs."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_geom.probing.planning.lineage import UNTRACED, Lineage, merge
from lightning_geom.probing.planning.trace import Identity, Observations
from lightning_geom.runtime.state.bounds import operation_name
from lightning_geom.runtime.state.tensors import ByStorage, operands, storage_of, view_of, written

# Groups of ATen operations, by name.
_SHAPE_ONLY = re.compile(r"_like$|^new_")
_WITH_WEIGHTS = re.compile(r"mm$|mv$|matmul|linear$|^_?conv|convolution|rnn|lstm|gru")
_COPIES = ("clone", "_to_copy", "_unsafe_view")
_REDUCTIONS = re.compile(r"^(mean|sum|amax)$|adaptive_avg_pool")
_SCATTERS = re.compile(r"index_(put|add|copy)|scatter")
_LOOKUPS = re.compile(r"index|embedding|scatter|gather|take")
_CLASS_LOSSES = re.compile(r"nll_loss|multi_margin_loss")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "mse_loss", "smooth_l1_loss", "huber_loss")
_RESIDUALS = re.compile(r"^r?sub$|mse_loss|smooth_l1_loss|huber_loss|binary_cross_entropy")
_QUANTISERS = re.compile(r"quant|_obs_fq_")
_SORTS = ("sort", "argsort", "randperm", "topk")


@dataclass
class _Storage:
    """What is known of one storage.

    Attributes:
        contents: A number that changes with its values, and passes on to plain copies.
        views: The lineages of those views that differ from the whole.
        is_assumed: Whether it was allocated empty, and no operation that we can see has filled it.
    """

    lineage: Lineage
    contents: int
    views: dict[tuple[Any, ...], Lineage] = field(default_factory=dict)
    is_assumed: bool = False


class NoGradBlocks(TorchFunctionMode):
    """While active, it counts the `torch.no_grad()` blocks that this thread is in.

    The gradient mode cannot show them, since it is off anyway. Entering and leaving then make the same call, and only
    their frames tell them apart.
    """

    _CHANGES: ClassVar = {torch.no_grad.__enter__.__code__: 1, torch.no_grad.__exit__.__code__: -1}
    depth = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
            self.depth += next((self._CHANGES[code] for code in callers if code in self._CHANGES), 0)
        return func(*args, **(kwargs or {}))


class Flow(TorchDispatchMode):
    """While active, it keeps each tensor's lineage. The trail is lost in NumPy and in `item()`.

    Args:
        samples: The batch size.
        on_scalar: Gets each float scalar that is computed from a network's output, such as a loss.
        on_operation: Gets each operation's name, arguments and results, while its inputs have their old lineage.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        samples: int,
        on_scalar: Callable[[Tensor], None],
        on_operation: Callable[[str, tuple[Any, ...], list[Tensor]], None],
    ) -> None:
        super().__init__()
        self.observed = Observations()
        self._samples = samples
        self._on_scalar = on_scalar
        self._on_operation = on_operation
        self._storages: ByStorage[_Storage] = ByStorage()
        self._counter = count()
        self._is_paused = False
        self._newest: dict[tuple[int, ...], Lineage] = {}  # By a tensor's shape without its last axis.
        # By tensor and not by storage, since `x.detach()` and `x` are the same view of one storage.
        self._modules_without_gradient = WeakIdKeyDictionary()
        self.no_grad_blocks = NoGradBlocks()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the operations inside, which are our own."""
        before = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = before

    @property
    def stops_gradients(self) -> bool:
        return self.no_grad_blocks.depth > 0 or torch.is_inference_mode_enabled()

    def _storage(self, tensor: Tensor) -> _Storage:
        known = self._storages.get(tensor)
        if known is None:
            known = self._storages[tensor] = _Storage(UNTRACED, next(self._counter))
        return known

    def lineage(self, tensor: Tensor) -> Lineage:
        storage = self._storage(tensor)
        return storage.views.get(view_of(tensor), storage.lineage)

    def identity(self, tensor: Tensor) -> Identity:
        offset = view_of(tensor)[:1] or (0,)
        return self._storage(tensor).contents, *offset, tensor.numel()

    def modules_with_gradient(self, tensor: Tensor) -> int:
        """Return the bits of the modules that a backward pass from `tensor` would reach in training."""
        return self.lineage(tensor).modules & ~int(self._modules_without_gradient.get(tensor, 0))

    def tag(self, tensor: Tensor, **changes: Any) -> None:
        """Change the lineage of this view alone."""
        self._storage(tensor).views[view_of(tensor)] = replace(self.lineage(tensor), **changes)

    def tag_module(self, tensor: Tensor, bit: int) -> None:
        """Record that `tensor` is an output of the module with this bit."""
        self.tag(tensor, modules=self.lineage(tensor).modules | bit)
        without = self._modules_without_gradient.get(tensor, 0)
        self._modules_without_gradient[tensor] = without | bit if self.stops_gradients else without & ~bit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._is_paused:
            self._follow(func, args, kwargs, list(operands([result])))
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        name = operation_name(func)
        inputs = list(operands([*args, *kwargs.values()]))
        self._on_operation(name, args, outputs)
        self.observed.uses_collectives |= "c10d" in func.namespace
        self.observed.has_jagged_tensors |= any(output.is_nested for output in outputs)
        if name in _SORTS and outputs[0].ndim == 1 and len(outputs[0]) >= self._samples > 1:
            self.observed.sorts_samples = True
        if "empty" in name:
            self._assume_filled(name, inputs, outputs)
            return
        self._drop_assumptions(func, args, kwargs)
        sources = [] if _SHAPE_ONLY.search(name) else [x for x in inputs if self.lineage(x) is not UNTRACED]
        parts = [self.lineage(source) for source in sources]
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and not any(part.fields for part in parts):
            parts.append(Lineage(is_noise=True))
        if not parts or not outputs:
            return
        self._observe(name, args, sources)
        first = outputs[0]
        lineage = self._result(name, args, parts, first, has_weights=len(parts) < len(inputs))
        self._pass_on_gradients(name, sources, outputs, lineage)
        self._pass_on_lineage(name, inputs, outputs, lineage, list(written(func, args, kwargs)))
        if lineage.fields and first.is_floating_point() and not first.is_nested:
            self._newest[tuple(first.shape[:-1])] = lineage
        if lineage.depth and first.ndim == 0 and first.is_floating_point():
            self._on_scalar(first)

    def _pass_on_gradients(self, name: str, sources: list[Tensor], outputs: list[Tensor], lineage: Lineage) -> None:
        if not lineage.modules:
            return
        without = lineage.modules
        if name != "detach" and not self.stops_gradients:
            for source in sources:
                without &= ~self.modules_with_gradient(source)
        for output in outputs:
            self._modules_without_gradient[output] = without

    def _pass_on_lineage(
        self, name: str, inputs: list[Tensor], outputs: list[Tensor], lineage: Lineage, changed: list[Tensor]
    ) -> None:
        changed_storages = {id(storage_of(tensor)) for tensor in changed}
        input_storages = {id(storage_of(tensor)) for tensor in inputs}
        for output in outputs:
            storage = self._storage(output)
            if id(storage_of(output)) in changed_storages:
                storage.views = {view: merge([before, lineage]) for view, before in storage.views.items()}
                storage.lineage = merge([lineage, storage.lineage])
                storage.contents = next(self._counter)
            elif id(storage_of(output)) in input_storages:
                storage.views[view_of(output)] = lineage
            else:
                storage.lineage = lineage
                if lineage.fields:
                    self.observed.largest_bytes = max(self.observed.largest_bytes, output.numel() * output.itemsize)
                is_copy = name in _COPIES or (_REDUCTIONS.search(name) and output.numel() == inputs[0].numel())
                if is_copy and self.identity(inputs[0])[1] == 0:
                    storage.contents = self._storage(inputs[0]).contents

    def _assume_filled(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Tag a new, empty tensor as computed from the tensor that it is modelled on.

        Triton and C++ kernels write their result into such a tensor, and the dispatcher never sees them run.
        """
        for output in outputs:
            if not output.is_floating_point() or output.is_nested or output.ndim < 2:
                continue
            source = self.lineage(inputs[0]) if name == "empty_like" else self._newest.get(tuple(output.shape[:-1]))
            if source is not None and source.fields:
                storage = self._storage(output)
                storage.lineage = replace(source, copied_fields=frozenset(), is_processed=True)
                storage.is_assumed = True

    def _drop_assumptions(self, func: Any, args: Any, kwargs: Any) -> None:
        """Forget what was assumed of an empty tensor, once an operation that we do see overwrites it."""
        if torch.Tag.pointwise in getattr(func, "tags", ()) and "out" not in kwargs:
            return  # It changes what a kernel has written, as an in-place activation does.
        # A collective's schema does not say that it writes to its first argument.
        targets = operands(args[:1]) if "c10d" in func.namespace else written(func, args, kwargs)
        for storage in map(self._storage, targets):
            if storage.is_assumed:
                storage.lineage = UNTRACED
                storage.views = {}
                storage.is_assumed = False

    def _observe(self, name: str, args: Any, sources: list[Tensor]) -> None:
        """Record how an operation uses the batch's own values."""
        observed = self.observed
        copied = frozenset().union(*(self.lineage(source).copied_fields for source in sources))
        has_output = any(self.lineage(source).depth for source in sources)
        if _RESIDUALS.search(name) and has_output:
            # A third argument of a loss holds weights.
            targets = [source for source in sources[:2] if not self.lineage(source).depth]
            observed.regression_targets.update(*(self.lineage(target).copied_fields for target in targets))
            observed.compared_tensors.update(map(self.identity, targets))
        if name.startswith("nll_loss") and len(args) == 5:
            observed.ignored_labels.add(args[4])
        if _CLASS_LOSSES.search(name):
            observed.class_targets |= copied
        elif name in _ARITHMETIC and has_output:
            observed.used_as_numbers |= copied
        elif name in ("ne", "eq", "gt") and len(copied) == 1 and isinstance(args[1], int):
            observed.compared_with[next(iter(copied))].add(args[1])

    def _picks_by_output(self, name: str, args: Any) -> bool:
        """Return whether an operation keeps only the rows that the network's own output selects."""
        if name == "nonzero":
            return bool(self.lineage(args[0]).depth)
        indices = list(operands(args[1])) if name == "index" else []
        has_mask = any(index.dtype == torch.bool for index in indices)
        return has_mask and any(self.lineage(index).depth for index in indices)

    def _mixes_on_purpose(self, name: str, args: Any) -> bool:
        """Return whether an operation reorders the first axis, pairs its rows, or is scaled by the batch."""
        first = args[0]
        if _QUANTISERS.search(name):  # They may take their range from the batch.
            return True
        if "batch_norm" in name:  # Its first flag says whether it uses the batch's statistics.
            return "no_training" not in name and next((arg for arg in args if isinstance(arg, bool)), True)
        if name in ("mm", "addmm", "_sparse_addmm", "_cdist_forward", "_euclidean_dist"):
            return all(self.lineage(factor).fields for factor in list(operands(args))[-2:])
        if _SCATTERS.search(name):
            return len(args) > 1 and isinstance(args[1], int) and args[1] == 0
        if not isinstance(first, Tensor) or not first.ndim or not self.lineage(first).fields:
            return False
        if name in ("flip", "roll"):
            return any(axis % first.ndim == 0 for axis in args[-1])
        if name == "index":
            return len(args[1]) == 1
        return name in ("index_select", "gather") and args[1] == 0

    def _result(self, name: str, args: Any, parts: list[Lineage], output: Tensor, has_weights: bool) -> Lineage:
        """Return the lineage of an operation's output."""
        lineage = merge(parts)
        if has_weights and _WITH_WEIGHTS.search(name) and output.ndim:
            is_convolution = "conv" in name and output.ndim > 2
            width = output.size(1 if is_convolution else -1)
            lineage = replace(lineage, depth=lineage.depth + 1, width=width, channels_first=is_convolution)
        if lineage.copied_fields and (lineage.depth or output.dtype == torch.bool or _LOOKUPS.search(name)):
            lineage = replace(lineage, copied_fields=frozenset())
        is_plain = name in (*_COPIES, "view", "detach", "cat", "stack") or any(part.is_noise for part in parts)
        if lineage.fields and not is_plain:
            lineage = replace(lineage, is_processed=True)
        if args and self._mixes_on_purpose(name, args):
            lineage = replace(lineage, is_mixed_on_purpose=True)
        if self._picks_by_output(name, args):
            lineage = replace(lineage, routed_length=len(output))
        elif lineage.routed_length is not None:
            if _SCATTERS.search(name) or lineage.routed_length not in output.shape[:2]:
                lineage = replace(lineage, routed_length=None)
        if name in ("cat", "stack") and len(parts) > 1:
            axis = args[1] % output.ndim if len(args) > 1 else 0
            parts_differ = len({(part.fields, part.entries) for part in parts}) > 1
            if axis == 0 and name == "cat" and (parts_differ or not lineage.depth):
                lineage = replace(lineage, joins_views=True)
            elif axis > 0 and parts_differ and not lineage.depth:
                lineage = replace(lineage, joins_columns=True)
        return lineage
