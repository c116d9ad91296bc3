"""`GeometryCallback`, under real Hugging Face Trainers."""

import os
import subprocess
import sys

import datasets
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

from lightning_geom import GeometryWarning, measure
from lightning_geom.huggingface import GeometryCallback
from lightning_geom.reporting import load_run
from tests import launching, wandb_file

WORDS = ["[PAD]", "[MASK]", "[UNK]", *"abcdefghijkl"]
CLASSES = ["early", "middle", "late"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]", unk_token="[UNK]")


def texts(count, seed):
    """A data set that keeps its text column. Each class has four words of its own."""
    generator, labels = torch.Generator().manual_seed(seed), [number % 3 for number in range(count)]
    numbers = [3 + 4 * label + torch.randint(4, (3 + k % 5,), generator=generator) for k, label in enumerate(labels)]
    lines = [" ".join(WORDS[number] for number in row) for row in numbers]
    table = datasets.Dataset.from_dict({"text": lines, "label": labels, **tokenizer()(lines)})
    return table.cast_column("label", datasets.ClassLabel(names=CLASSES))


def make(folder, is_masked=False, **arguments):
    set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(WORDS), num_labels=3, **sizes)
    usual = {"num_train_epochs": 3, "logging_steps": 2, "learning_rate": 3e-3, "per_device_train_batch_size": 16}
    quiet = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    data = [texts(64, 0), texts(48, 1)]
    return Trainer(
        (BertForMaskedLM if is_masked else BertForSequenceClassification)(config),
        TrainingArguments(folder, **usual | quiet | arguments),
        DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.4, seed=1) if is_masked else None,
        *([table.remove_columns("label") for table in data] if is_masked else data),
        processing_class=tokenizer(),
    )


def watched(trainer, **options):
    trainer.add_callback(callback := GeometryCallback(trainer, **{"report": False, "strict": True} | options))
    return callback


def outcome(trainer):
    timings = ("runtime", "per_second")
    logs = [{key: v for key, v in row.items() if not key.endswith(timings)} for row in trainer.state.log_history]
    return logs, {name: weight.tolist() for name, weight in trainer.model.state_dict().items()}


def steps(callback):
    return [snapshot.step for snapshot in callback.history]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"logging_strategy": "epoch", "eval_strategy": "epoch", "gradient_accumulation_steps": 3},
        {"is_masked": True},
        {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5},
    ],
    ids=["plain", "by epoch", "a collator with a generator", "autocast"],
)
def test_weights_and_logs_are_those_of_a_run_without_it(arguments):
    (plain := make("plain", **arguments)).train()
    trainer = make("watched", **arguments)
    callback = watched(trainer, every_n_steps=2, random_baseline=True, extra_probes={"train": "train"})
    trainer.train()
    assert outcome(trainer) == outcome(plain) and sum("loss" in row for row in trainer.state.log_history) >= 3
    assert steps(callback) == steps(callback.probes["train"]) == list(range(0, trainer.state.max_steps + 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("step", [4, 6], ids=["at an epoch's end", "inside an epoch"])
def test_a_resume_changes_nothing_and_continues_the_curves(step):
    saving = {"save_strategy": "steps", "save_steps": 2}
    make("plain", **saving).train()
    (plain := make("plain", **saving)).train(resume_from_checkpoint=f"plain/checkpoint-{step}")
    whole = watched(first := make("watched", **saving))
    first.train()
    callback = watched(second := make("watched", **saving))
    second.train(resume_from_checkpoint=f"watched/checkpoint-{step}")
    assert outcome(second) == outcome(plain)
    assert steps(callback) == steps(load_run("watched")) == [0, 4, 8, 12]
    features = whole.history[-1].features_layer
    assert callback.history[-1].scalars[features] == pytest.approx(whole.history[-1].scalars[features], nan_ok=True)


def test_the_numbers_are_those_of_the_evaluation_data(capsys):
    callback = watched(trainer := make("run", run_name="first try", weight_decay=0.25), report=True)
    trainer.train()
    batch = dict(trainer.data_collator(list(trainer.eval_dataset.remove_columns("text"))))
    with torch.no_grad():
        output = trainer.model.eval()(**batch, output_hidden_states=True)
    mask, last, run = batch["attention_mask"][..., None], callback.history[-1], load_run("run")
    spectrum = torch.linalg.eigvalsh(((output.hidden_states[1] * mask).sum(1) / mask.sum(1)).double().T.cov())
    expected = float(spectrum.sum() ** 2 / spectrum.square().sum())
    assert last.scalars["bert.encoder.layer.0"]["participation_ratio"] == pytest.approx(expected, rel=1e-4)
    assert last.output["accuracy"] == pytest.approx(float((output.logits.argmax(1) == batch["labels"]).float().mean()))
    assert [snapshot.epoch for snapshot in callback.history] == [0, 0, 1, 2] and last.progress == 1
    assert (run.name, run.status, run.settings["weight_decay"]) == ("first try", "finished", "0.25")
    assert list(run.history[-1].class_names.values()) == CLASSES and callback.findings == []
    said = capsys.readouterr().err
    assert "48 samples from the evaluation data" in said and f"Report: {callback.dirpath}/report.html" in said


def test_the_last_measurement_is_of_the_last_weights_and_not_of_the_best():
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "loss"}
    trainer = make("run", load_best_model_at_end=True, greater_is_better=True, num_train_epochs=9, **arguments)
    callback = watched(trainer, every_n_epochs=100)
    trainer.add_callback(EarlyStoppingCallback(2))
    trainer.train()
    step = trainer.state.global_step
    assert steps(callback) == [0, step] and trainer.state.best_global_step < step < 36
    batch = dict(trainer.data_collator(list(trainer.eval_dataset.remove_columns("text"))))
    expected = measure(BertForSequenceClassification.from_pretrained(f"run/checkpoint-{step}"), batch)
    rms = [snapshot.scalars[expected.features_layer]["rms"] for snapshot in (callback.history[-1], expected)]
    assert rms[0] == pytest.approx(rms[1], rel=1e-5)


def test_a_failure_warns_and_training_goes_on():
    (plain := make("plain")).train()
    callback = watched(trainer := make("run"), strict=False, forward_fn=lambda model, batch: 1 / 0)
    with pytest.warns(GeometryWarning, match="Measuring failed.*ZeroDivisionError"):
        trainer.train()
    assert callback.history == [] and outcome(trainer) == outcome(plain)


@pytest.mark.filterwarnings("ignore:.*NaN or infinite")
def test_a_finding_can_stop_training():
    trainer = make("run")
    trainer.model.bert.pooler.dense.weight.data[0, 0] = torch.nan
    callback = watched(trainer, stop_on=["non_finite"], strict=False)
    trainer.train()
    assert [finding.kind for finding in callback.findings] == ["non_finite"] and trainer.state.global_step <= 1


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match="nearest are: probe_size"):
        GeometryCallback(make("run"), probesize=3)
    with pytest.raises(TypeError, match="Give the Trainer itself"):
        GeometryCallback(torch.nn.ReLU())
    with pytest.raises(ValueError, match="must be 'train', 'validation'"):
        GeometryCallback(make("run"), probe="test")


@pytest.mark.slow
def test_wandb_and_tensorboard_get_the_monitors_keys(tmp_path):
    import wandb

    wandb.init(dir=tmp_path)  # WANDB_DIR is read only once in a process.
    callback = watched(trainer := make("run", report_to=["wandb", "tensorboard"]), report=True)
    trainer.train()
    wandb.finish()
    key = "geom_knn_accuracy/bert.encoder.layer.1"
    expected = [(s.step, pytest.approx(s.scalars["bert.encoder.layer.1"]["knn_accuracy"])) for s in callback.history]
    rows = wandb_file.offline_runs(tmp_path)[0].history
    assert [(row["train/global_step"], row[key]) for row in rows if key in row] == expected
    assert sum("train/loss" in row for row in rows) == 6
    assert any(name.startswith("geometry/report") for row in rows for name in row)
    events = EventAccumulator(str(next(tmp_path.rglob("events.out*")).parent)).Reload()
    assert [(event.step, event.value) for event in events.Scalars(key)] == expected


@pytest.mark.slow
def test_everything_else_works_without_transformers_and_pandas():
    program = (
        # Lightning comes first, since it imports whatever is installed.
        "import lightning, sys, torch; hidden = ['transformers', 'pandas', 'datasets']\n"
        "sys.modules.update({name: None for name in [*hidden, *sys.modules] if name.split('.')[0] in hidden})\n"
        "from lightning_geom import *\n"
        "net, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(40, 4)\n"
        "compare(net, net, x).figure(), reporting.show(measure(net, x)), print(*reporting.table(measure(net, x)))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["run", "probe", "step", "layer", "quantity", "value"]


@pytest.mark.slow
def test_two_processes_share_the_work_and_train_as_without_it(tmp_path):
    first, second = launching.run_on_two_ranks("tests.test_hugging_face", tmp_path)
    assert first["watched"] == first["plain"] and first["resumed"][1] == first["plain resumed"][1]
    assert first["curve"] == second["curve"] and list(first["curve"]) == [0, 2, 4, 6]
    alone = watched(trainer := make("alone", max_steps=1))
    trainer.train()
    assert first["curve"][0] == pytest.approx(alone.history[0].scalars["bert.encoder.layer.1"]["rms"], rel=1e-5)


def train_as_one_of_two_ranks(rank):
    os.environ["RANK"] = rank
    results, arguments = {}, {"ddp_backend": "gloo", "save_strategy": "epoch"}
    for name, folder in {"plain": "a", "plain resumed": "a", "watched": "b", "resumed": "b"}.items():
        trainer = make(folder, **arguments)
        callback = watched(trainer) if folder == "b" else None
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2" if "resumed" in name else None)
        results[name] = outcome(trainer)
    results["curve"] = {s.step: s.scalars["bert.encoder.layer.1"]["rms"] for s in callback.history}
    torch.save(results, f"results{rank}.pt")


if __name__ == "__main__":
    train_as_one_of_two_ranks(sys.argv[2])
