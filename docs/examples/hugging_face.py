"""Curves from the Hugging Face Trainer. It needs `transformers` and `accelerate`."""

from typing import Any

from classifier import digits
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTConfig, ViTForImageClassification

from lightning_geom import Tracker


class Geometry(TrainerCallback):
    """Measures on the first process, at the start and after each epoch."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        data = DataLoader(trainer.eval_dataset, trainer.args.eval_batch_size, collate_fn=trainer.data_collator)
        self.tracker = Tracker(trainer.model, data, dirpath=f"{trainer.args.output_dir}/geometry")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self.tracker.measure(state.global_step, int(state.epoch or 0))
            self.trainer.log(self.tracker.scalars(log=["boundary_margin", "participation_ratio"]))

    on_train_begin = on_epoch_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.tracker.write_report()


def main() -> Tracker:
    samples = [{"pixel_values": x.view(1, 8, 8), "labels": y} for x, y in zip(*digits(), strict=True)]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes))
    settings = {"num_train_epochs": 3, "learning_rate": 3e-3, "per_device_train_batch_size": 64, "save_strategy": "no"}
    arguments = TrainingArguments("outputs/hugging-face", report_to="none", **settings)
    trainer = Trainer(model, arguments, train_dataset=samples[300:], eval_dataset=samples[:300])
    trainer.add_callback(geometry := Geometry(trainer))
    trainer.train()
    return geometry.tracker


if __name__ == "__main__":
    main()
