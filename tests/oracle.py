"""The right numbers of a set-up, from plain hooks during the model's real step. No code is the package's."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import reference


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def first_float(value):
    return next(t for t in tree_leaves(value) if isinstance(t, torch.Tensor) and t.is_floating_point() and t.ndim)


class Seen:
    """What hooks saw, by the package's spelling: `relu`, `relu-2`, `head.input`. The model itself is `output`.

    No hook sees `fc.activation`, so that is the given `activation` of what `fc` put out.
    """

    def __init__(self, model, activation):
        self.model = model
        self.inputs, self.outputs = defaultdict(list), defaultdict(list)
        self.activation = activation

    def raw(self, name):
        module, number, side = re.fullmatch(r"(.*?)(?:-(\d+))?(\.input)?", name).groups()
        if module.endswith(".activation") and module not in self.outputs:
            return self.activation(self[module.removesuffix(".activation")])
        return (self.inputs if side else self.outputs)[module][int(number or 1) - 1]

    def __getitem__(self, name):
        return first_float(self.raw(name))


def start_batch_norm(model, step, batches):
    """Give each BatchNorm that has seen nothing the statistics of all its inputs, one layer after the other."""
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.running_mean is not None and not module.running_mean.any():
            seen = [watch(model, partial(step, model, copy.deepcopy(batch))) for batch in batches]
            inputs = [first_float(call) for each in seen for call in each.inputs[name]]
            if inputs:
                values = torch.cat([x.transpose(0, 1).flatten(1) for x in inputs], 1)
                module.running_mean.copy_(values.mean(1))
                module.running_var.copy_(values.var(1))


def watch(model, step, activation=torch.relu):
    def kept(value):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)

    seen = Seen(model, activation)
    with ExitStack() as stack:
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule) or path.endswith("_orig_mod"):
                continue
            name = path.replace("_orig_mod.", "") or "output"

            def before(_, args, kwargs, name=name):
                seen.inputs[name].append(kept((args, kwargs)))

            def after(_, args, output, name=name):
                seen.outputs[name].append(kept(output))

            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.backends.mha.set_fastpath_enabled, True)
        torch.backends.mha.set_fastpath_enabled(False)
        step()
    return seen


@dataclass
class Truth:
    """How a person who knows the model would read it.

    `rows[layer](seen, batch)` gives a layer's rows. Other layers are `pool(seen[layer], batch)`. `inputs[layer]` is the
    layer's reference, if that is not `input`.
    """

    rows: dict = field(default_factory=dict)
    pool: Callable = lambda tensor, batch: tensor
    input: str = "net.input"
    inputs: dict = field(default_factory=dict)
    labels: Callable = lambda batch: batch[1]
    step: Callable = lambda model, batch: model.loss(batch)
    batches: Callable = lambda data: data[-1]
    activation: Callable = torch.relu  # What the model's functional activations do.
    random: tuple = ()  # Layers that depend on random draws, and so have no one right value.
    tolerance: float = 1e-4

    def capture(self, model, batches, layers, labelled, is_start=False):
        rows, labels = defaultdict(list), []
        own = copy.deepcopy(model.state_dict())
        if is_start:
            start_batch_norm(model, self.step, batches)
        state = copy.deepcopy(model.state_dict())
        for given in batches:
            model.load_state_dict(state)  # Some buffers change in evaluation mode too.
            batch = copy.deepcopy(given)
            seen = watch(model, lambda: self.step(model, batch), self.activation)  # noqa: B023
            for layer in layers:
                if layer in self.rows:
                    found = self.rows[layer](seen, given)
                else:
                    found = self.pool(seen[self.input if layer == "input" else layer], given)
                rows[layer].append(found.reshape(len(found), -1))
            labels += list(np.asarray(torch.as_tensor(self.labels(given)).cpu())) if labelled else []
        model.load_state_dict(own)
        return {layer: reference.rows(torch.cat(parts)) for layer, parts in rows.items()}, np.array(labels)

    def check(self, snapshot, model, batches, labelled):
        rows, labels = self.capture(model.eval(), batches, list(snapshot.scalars), labelled, snapshot.step == 0)
        for layer, x in rows.items():
            assert len(x) == snapshot.samples
            if layer in self.random:
                continue
            expected = {"participation_ratio": reference.participation_ratio(x)}
            if not re.fullmatch(r"input(-\d+)?", layer):
                before = rows[self.inputs.get(layer, "input")]
                expected["scale"] = np.sqrt(x.var(0).sum() / before.var(0).sum())
                # Unlike the two above, this one sees rows that are in the wrong order.
                with np.errstate(all="ignore"):
                    ratios = reference.pdist(x) / reference.pdist(before)
                expected["euclidean_distortion"] = np.log(ratios[np.isfinite(ratios) & (ratios > 0)]).std()
            if labelled:
                expected["closest_inter_euclidean"] = reference.boundary(reference.distances(x), labels)[2].mean()
            found = {name: snapshot.scalars[layer][name] for name in expected}
            assert found == pytest.approx(expected, rel=self.tolerance, abs=1e-6), layer
