"""The Trainer's integrations, in the shape of Lightning loggers, so that the monitor's sinks can write to them.

`Trainer.log` is not used. It would clear the flag that makes the Trainer log its own loss, fill the terminal, and put
every quantity into the `log_history` of each checkpoint.
"""

from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from lightning_geom.reporting.loggers.sinks import Sink, TensorBoardSink
from lightning_geom.reporting.loggers.wandb import WandbSink

_WANDB_AXIS = "train/global_step"


class _Wandb:
    """Logs without the integration's prefix "train/", under which all quantities would share one section."""

    @property
    def experiment(self) -> Any:
        import wandb

        return wandb.run

    def log_metrics(self, values: dict[str, Any], step: int) -> None:
        self.experiment.log(values | {_WANDB_AXIS: step})


class _TensorBoard:
    def __init__(self, writer: Any) -> None:
        self.experiment = writer

    def log_metrics(self, values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            self.experiment.add_scalar(key, value, step)
        self.experiment.flush()  # The integration closes the writer before our last drawing.


class _Integration:
    def __init__(self, trainer: Trainer, callback: TrainerCallback) -> None:
        self._trainer = trainer
        self._callback = callback

    def log_metrics(self, values: dict[str, float], step: int) -> None:
        trainer = self._trainer
        self._callback.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=values)


def open_sinks(trainer: Trainer, section: str) -> list[Sink]:
    """Return a sink for each of `report_to`. Call on the first process, once they have started."""
    sinks: list[Sink] = []
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, WandbCallback):
            sinks.append(WandbSink(_Wandb(), section, _WANDB_AXIS))
        elif isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            sinks.append(TensorBoardSink(_TensorBoard(callback.tb_writer), section))
        elif type(callback).__module__.startswith("transformers.integrations"):
            sinks.append(Sink(_Integration(trainer, callback), section))
    return sinks
