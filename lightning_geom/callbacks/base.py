"""What both callbacks do: refuse what they cannot serve, tell themselves from their like, and travel as pickles."""

from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

import pytorch_lightning
from lightning.pytorch import Callback, Trainer
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset
from typing_extensions import override

from lightning_geom._errors import ProbeError
from lightning_geom.callbacks import internals
from lightning_geom.callbacks.runtime import check_strategy
from lightning_geom.callbacks.spawn_results import SpawnResults
from lightning_geom.measurement.options import Options
from lightning_geom.runtime.faults import Faults
from lightning_geom.storage import migrations

# A pickle names its callback's class first, and so loads this module before it needs the others.
migrations.accept_pickled_callbacks()


class LeftOutData(Dataset[Any]):
    """Takes the place of the user's data in a callback that `save_hyperparameters()` puts into checkpoints."""

    def __len__(self) -> int:
        raise ProbeError(
            "This callback was loaded from a checkpoint's hyperparameters, which do not hold the data that it was "
            "given. Pass a new callback to `load_from_checkpoint`, under the same argument."
        )


def is_spawning() -> bool:
    """Return whether what is being pickled goes to a new process of this job, and not to a file."""
    return get_spawning_popen() is not None


def after_all_callbacks(trainer: Trainer, action: Callable[[], None]) -> None:
    """From `on_exception`, have `action` run after those of all callbacks. The strategy's hook comes then."""
    strategy: Any = trainer.strategy
    hook = strategy.on_exception
    earlier = vars(strategy).get("on_exception")

    def once(exception: BaseException) -> None:
        del strategy.on_exception
        if earlier is not None:
            strategy.on_exception = earlier
        hook(exception)
        action()

    strategy.on_exception = once


class GuardedCallback(Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback for the Trainers of both `lightning.pytorch` and `pytorch_lightning`.

    It is pickled as its `arguments`, since `save_hyperparameters()` may put it into checkpoints that outlive our names.
    """

    def __init__(self, arguments: dict[str, Any], options: Options, faults: Faults) -> None:
        self._arguments = arguments
        self._options = options
        self._faults = faults
        self._spawn_results = SpawnResults()
        self._number = 0  # Among the Trainer's callbacks of this kind, from 1.
        self._is_hyperparameter = False
        self._has_trained = False

    @property
    def _kind(self) -> Any:
        """Our own class, also if this is of a user's subclass."""
        return next(cls for cls in type(self).__mro__ if GuardedCallback in cls.__bases__)

    def _pickled(self, data: Any) -> Any:
        """Return what a pickle of this callback holds in place of data that the user gave it."""
        goes_into_checkpoints = self._is_hyperparameter and not is_spawning()
        return LeftOutData() if goes_into_checkpoints and not isinstance(data, str | None) else data

    def __getstate__(self) -> dict[str, Any]:
        # Each run gives a callback the module's `log` methods anew. They would pull the whole module into the pickle.
        ours = {*vars(self._kind()), "log", "log_dict"}
        attributes = {name: value for name, value in vars(self).items() if name not in ours}
        if is_spawning():
            attributes["_spawn_results"] = self._spawn_results
        # Naming these makes pickle import the modules that register them, before `metrics` is resolved.
        functions = [each.function for each in self._options.quantities if each.is_users]
        arguments = dict(self._arguments)
        return {"functions": functions, "arguments": arguments, "attributes": attributes, "trained": self._has_trained}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._kind.__init__(self, **state["arguments"])
        self._has_trained = state["trained"]
        vars(self).update(state["attributes"])

    @property
    def _suffix(self) -> str:
        """What tells this callback's folder and keys from those of the first of its kind."""
        return "" if self._number <= 1 else f"-{self._number}"

    def _peers(self, trainer: Trainer) -> list[Any]:
        return [each for each in trainer.callbacks if isinstance(each, self._kind)]  # type: ignore[attr-defined]

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._number = 1 + self._peers(trainer).index(self)
        self._faults.is_rank_zero = trainer.is_global_zero
        for leaf in tree_leaves([internals.hyperparameters(owner) for owner in (pl_module, trainer.datamodule)]):
            if isinstance(leaf, GuardedCallback):
                leaf._is_hyperparameter = True
        check_strategy(trainer, type(self).__name__)

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_model(trainer)

    def _check_model(self, trainer: Trainer) -> None:
        # Only now has `configure_model` built and sharded the modules.
        check_strategy(trainer, type(self).__name__)
        self._options.check_model(trainer.lightning_module)
