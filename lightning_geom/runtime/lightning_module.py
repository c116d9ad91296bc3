"""Running a LightningModule's own steps and batch hooks, with or without a Trainer."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_geom.runtime.batches import Batch, is_plain
from lightning_geom.runtime.passes import Caller, Runtime
from lightning_geom.runtime.state.effects import Inert
from lightning_geom.runtime.state.guard import overridden
from lightning_geom.runtime.state.users_code import package_of

_STEPS = {"validation": "validation_step", "train": "training_step", "test": "test_step"}
_EARLY_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
_SILENCED = ("log", "print", "manual_backward", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


def is_lightning_module(model: nn.Module) -> bool:
    # By name, because `lightning.pytorch` and `pytorch_lightning` each have their own class.
    return any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)


def overrides(model: nn.Module, method: str) -> bool:
    """Return whether the user's class defines this method of Lightning's."""
    owner = next(kind for kind in type(model).__mro__ if method in vars(kind))
    return not owner.__module__.startswith(("lightning.pytorch.core", "pytorch_lightning.core"))


def _run_step(model: nn.Module, name: str, batch: Any) -> None:
    parameters = list(inspect.signature(getattr(type(model), name)).parameters.values())[1:]
    # Batch number 1, since steps often save pictures of batch 0.
    arguments: tuple[Any, ...] = (batch, 1, 0)
    if parameters and parameters[0].name == "dataloader_iter":
        arguments = (iter([arguments]),)
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = max(len(named), 2 * any(p.kind is p.VAR_POSITIONAL for p in parameters))
    getattr(model, name)(*arguments[: min(count, 2 if name == _STEPS["train"] else 3)])


def _inert(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = real(*args, **kwargs)
    return [Inert() for _ in found] if isinstance(found, list) else found and Inert()


def _idle_trainer() -> SimpleNamespace:
    """Return a stand-in that answers what steps and batch hooks commonly ask a Trainer."""
    stages = dict.fromkeys(("training", "sanity_checking", "testing", "predicting"), False)
    counters = dict.fromkeys(("global_step", "current_epoch", "global_rank", "local_rank"), 0)
    return SimpleNamespace(
        **stages,
        **counters,
        validating=True,
        evaluating=True,
        is_global_zero=True,
        world_size=1,
        logger=Inert(),
        loggers=[],
    )


class ModuleRuntime(Runtime):
    """Runs a LightningModule. During a pass it cannot log, and its optimisers and loggers do nothing."""

    model: Any

    def _trainer(self) -> Any:
        try:
            return self.model.trainer
        except RuntimeError:  # It is not attached to one.
            return None

    @property
    def own_packages(self) -> frozenset[str]:
        written = [kind for kind in type(self.model).__mro__ if any(name in vars(kind) for name in _STEPS.values())]
        return frozenset(package_of(kind.__module__) for kind in written) - {"lightning", "pytorch_lightning"}

    def steps(self, split: str | None) -> list[Caller]:
        names = dict.fromkeys([_STEPS[split or "validation"], *_STEPS.values()])
        own = [name for name in names if overrides(self.model, name)]
        return [
            Caller(partial(_run_step, self.model, name), name, is_step=True, is_training_step=name == _STEPS["train"])
            for name in own
        ]

    def transfer_copies(self, stored: Batch) -> bool:
        owners = (self.model, getattr(self._trainer(), "datamodule", None))
        hooks = [getattr(owner, name) for owner in owners if owner is not None for name in _EARLY_HOOKS]
        are_lightnings = all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)
        # Lightning leaves the tensors inside other objects where they are.
        return super().transfer_copies(stored) and are_lightnings and is_plain(stored.data)

    def transfer(self, batch: Any, on_host: frozenset[int]) -> Any:
        model = self.model
        batch = model.on_before_batch_transfer(batch, 0)
        if "transfer_batch_to_device" in vars(model) or overrides(model, "transfer_batch_to_device"):
            batch = model.transfer_batch_to_device(batch, self.device, 0)
        else:
            batch = super().transfer(batch, on_host)
        return model.on_after_batch_transfer(batch, 0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        model = self.model
        trainer = self._trainer()
        replaced: dict[str, Any] = {name: Inert() for name in _SILENCED}
        with ExitStack() as stack:
            if trainer is None:
                stack.callback(setattr, model, "trainer", None)
                model.trainer = _idle_trainer()
            else:
                replaced |= {name: partial(_inert, getattr(model, name)) for name in ("optimizers", "lr_schedulers")}
            if hasattr(type(trainer), "validating"):  # Under Fabric it is only a shim.
                stack.callback(setattr, trainer, "loggers", trainer.loggers)
                trainer.loggers = [Inert() for _ in trainer.loggers]
                if trainer.training:
                    # Batch hooks read this to decide whether to augment.
                    stack.callback(setattr, trainer, "training", True)
                    trainer.validating = True
            stack.enter_context(overridden(model, **replaced))
            yield
