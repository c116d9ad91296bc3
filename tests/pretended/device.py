"""The device itself: a function mode that sees every call of torch."""

import re
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from tests.pretended import refusals
from tests.pretended.placement import is_on_device, memory_of, put_on_device, tensors_in

HOST = torch.device("cpu")
_DRAWS = re.compile(r"^rand|dropout|bernoulli|multinomial|^normal|(uniform|exponential|random)_$|attention|^lstm|^gru")
_LOSSES = re.compile(r"cross_entropy|^(nll|mse|huber|smooth_l1)_loss$")


class Generator:
    """What `torch.cuda.default_generators` holds. Its state is a generator of the host."""

    device = HOST

    def __init__(self):
        self.state = torch.Generator()

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return torch.Generator().set_state(self.state.get_state())

    @contextmanager
    def drawing(self):
        """The CPU's kernels draw from this one for a while."""
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.state.get_state())
        try:
            yield
        finally:
            self.state.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


def _one_hot(labels, num_classes=-1):
    """A CPU checks the labels first. CUDA leaves that to `scatter_`."""
    classes = int(labels.max()) + 1 if num_classes < 0 else num_classes
    return labels.new_zeros(*labels.shape, classes).scatter_(-1, labels[..., None], 1)


def _saved_inside(node, outside):
    """Return what a loss has saved for its backward pass, such as its own log-softmax. Old torch unpacks it."""
    if node is None or node in outside:
        return []
    saved = {name: raw for name in ("self", "target") if (raw := getattr(node, f"_raw_saved_{name}", None))}
    own = [raw.data if hasattr(raw, "data") else getattr(node, f"_saved_{name}") for name, raw in saved.items()]
    return tensors_in([own, *(_saved_inside(earlier, outside) for earlier, _ in node.next_functions)])


class Device(TorchFunctionMode):
    """`capacity` is its memory in bytes. After a failed assert, `failed_assert` says why every call fails."""

    def __init__(self, kind, index, generator, capacity):
        super().__init__()
        self.kind, self.device, self.generator, self.capacity = kind, torch.device(kind, index), generator, capacity
        self.peak = self.synchronised = 0
        self._sizes = {}
        self.failed_assert = None

    @property
    def used(self):
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        return sum(self._sizes.values())

    def _allocate(self, tensor):
        refusals.check_dtype(self.kind, tensor.dtype)
        if self.capacity is not None and (memory := memory_of(tensor)) is not tensor and not is_on_device(tensor):
            if self.used + memory.nbytes() > self.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {memory.nbytes()} bytes")
            self._sizes[StorageWeakRef(memory)] = memory.nbytes()
            self.peak = max(self.peak, self.used)
        return put_on_device(tensor)

    def _means_device(self, device):
        named = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        if named.type == self.kind and named.index not in (None, self.device.index):
            raise RuntimeError(f"This process has {self.device}, and asked for {named}")
        return named.type == self.kind

    def _copy(self, tensor, to_device, dtype=None, copy=False, **options):
        if is_on_device(tensor):  # MPS converts before it copies to the host.
            refusals.check_dtype(self.kind, dtype)
        result = tensor.to(dtype or tensor.dtype, copy=copy or to_device != is_on_device(tensor), **options)
        return self._allocate(result) if to_device else result

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            return self._copy(tensor, is_on_device(args[0]), args[0].dtype, copy)
        if args and isinstance(args[0], int):
            args = (torch.device(self.kind, args[0]), *args[1:])
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        to_device = is_on_device(tensor) if device is None else self._means_device(device)
        return self._copy(tensor, to_device, dtype, copy, memory_format=layout or torch.preserve_format)

    def _property(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and is_on_device(tensor):
            return self.device if name == "device" else name == f"is_{self.kind}"
        value = getter(tensor)
        # Autograd makes gradients out of our sight.
        return put_on_device(value) if name == "grad" and value is not None and is_on_device(tensor) else value

    def _launch(self, func, name, args, kwargs):
        refusals.check_kernel(self.kind, name, args, kwargs)
        with ExitStack() as stack:
            if _DRAWS.search(name):
                stack.enter_context(self.generator.drawing())
            if torch.is_autocast_enabled(self.kind):
                stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype(self.kind), cache_enabled=False))
            try:
                return (_one_hot if name == "one_hot" else func)(*args, **kwargs)
            except Exception as error:
                if self.kind == "cuda" and refusals.is_device_assert(name, args, error):
                    self.failed_assert = f"{name}: {error}"
                raise

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._property(func, args[0])
        if name == "_parse_to":
            return func(*args, **kwargs)
        given = tensors_in([args, kwargs])
        runs_here = any(map(is_on_device, given))
        if runs_here and self.failed_assert:
            raise RuntimeError(f"CUDA error: device-side assert triggered, by {self.failed_assert}")
        if name in ("to", "type_as"):
            return self._to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self._copy(args[0], name == "cuda")
        if runs_here and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name == "copy_" and is_on_device(args[1]):
            refusals.check_dtype(self.kind, args[0].dtype)

        if kwargs.get("device") is not None:
            runs_here = self._means_device(kwargs["device"])
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return self._copy(args[0], runs_here, kwargs.get("dtype"))
            kwargs["device"] = HOST if runs_here else kwargs["device"]
        elif name in refusals.INDEXING:
            refusals.check_indexing(*args)
            runs_here = is_on_device(args[0])
        elif runs_here:
            refusals.check_one_device(name, given)
        if not runs_here:
            return func(*args, **kwargs)

        result = self._launch(func, name, args, kwargs)
        earlier = {id(memory_of(tensor)) for tensor in given}
        # The sizes and lengths of a packed batch are on the host.
        for tensor in tensors_in(result)[: 1 if name.endswith("ed_sequence") else None]:
            if id(memory_of(tensor)) not in earlier:
                self._allocate(tensor)
        for tensor in _saved_inside(result.grad_fn, [t.grad_fn for t in given]) if _LOSSES.search(name) else ():
            if tensor.ndim:  # A single number may lie on the host.
                put_on_device(tensor)
        return result
