"""Under the Hugging Face Trainer the probe gets what training gets, and the curves belong to their run."""

import copy
import gc
import pickle
import shutil
from pathlib import Path
from unittest.mock import MagicMock, patch

import datasets
import pytest
import torch
from accelerate.state import GradientState
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import (
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.integrations import MLflowCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import HPSearchBackend
from trl import SFTConfig, SFTTrainer

from lightning_geom import GeometryWarning, measure, reporting
from lightning_geom.reporting import load_run
from tests import models as m
from tests.models import monitor
from tests.reference import assert_same_scalars
from tests.released_runs import hugging_face_trainer as make
from tests.test_hugging_face import outcome, steps, tokenizer, watched

QUIET = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}


class At(TrainerCallback):
    def __init__(self, hook, step, action):
        setattr(self, hook, lambda args, state, control, **_: action() if state.global_step == step else None)


def trained(trainer, **arguments):
    callback = watched(trainer, metrics=["rms", "cka_to_start"])
    trainer.train(**arguments)
    return callback


def curve(run):
    return {snapshot.step: snapshot.scalars[snapshot.features_layer]["rms"] for snapshot in run.history}


def test_push_to_hub_uploads_none_of_the_files():
    watched(trainer := make("run", max_steps=4), report=True)
    trainer.train()
    trainer.hub_model_id = "nobody/nothing"
    with (
        patch("transformers.trainer.hf_api", return_value=(api := MagicMock())),
        patch.object(trainer, "create_model_card"),
    ):
        trainer.push_to_hub()
    files = [file.relative_to("run").as_posix() for file in Path("run").rglob("*") if file.is_file()]
    uploaded = filter_repo_objects(files, ignore_patterns=api.upload_folder.call_args.kwargs["ignore_patterns"])
    assert sorted(uploaded) == ["config.json", "model.safetensors", "training_args.bin"]
    assert {"_geometry/maps.json", "_geometry/report.html"} <= set(files) and steps(load_run("run")) == [0, 4]


@pytest.mark.parametrize("extra", [{}, {"text": ["a"] * 32}])
def test_a_peft_model_gets_the_inputs_that_it_passes_on(extra):
    trainer = make("run")
    batch = trainer.data_collator(trainer.eval_dataset) | {"token_type_ids": torch.randint(2, (32, 6))}
    expected = measure(trainer.model, batch)
    assert expected.scalars != measure(trainer.model, batch | {"token_type_ids": torch.zeros(32, 6).long()}).scalars
    found = measure(get_peft_model(trainer.model, LoraConfig(task_type="SEQ_CLS")), batch | extra)
    assert found.scalars[found.features_layer]["rms"] == expected.scalars[expected.features_layer]["rms"]


def test_the_compute_loss_of_a_subclass_prepares_the_inputs_and_keeps_nothing_of_the_probe():
    class Reversing(Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(inputs["input_ids"].flip(1)).logits
            self.sizes.append(len(logits))
            self.log({"size": len(logits)})
            return F.cross_entropy(logits, inputs["labels"])

    results = []
    for is_watched in (False, True):
        trainer = make("run", max_steps=4)
        trainer.__class__, trainer.sizes = Reversing, []
        callback = watched(trainer) if is_watched else None
        trainer.train()
        results.append((outcome(trainer), trainer.sizes))
    batch = trainer.data_collator(trainer.eval_dataset)
    expected = measure(trainer.model, batch | {"input_ids": batch["input_ids"].flip(1)})
    assert results[0] == results[1]
    assert_same_scalars(callback.history[-1], expected, 1e-3, but=["cka_to_start"])


def llama():
    set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return LlamaForCausalLM(LlamaConfig(vocab_size=15, initializer_range=0.3, use_cache=False, **sizes))


def texts():
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(3, 15, (4 + k % 9,), generator=generator).tolist()} for k in range(40)]


def assert_each_text_is_a_sample(snapshot, prefix=""):
    model, layer = llama().eval(), f"{prefix}model.layers.0"
    states = []
    model.model.layers[0].register_forward_hook(lambda *arguments: states.append(arguments[2][0].mean(0)))
    with torch.no_grad():
        for text in texts():
            model(torch.tensor([text["input_ids"]]))
    expected = torch.pdist(F.normalize(torch.stack(states))).square().mean()
    assert snapshot.samples == 40
    assert snapshot.scalars[layer]["mean_cosine"] == pytest.approx(1 - float(expected) / 2, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"padding_free": True, "max_length": None},
        {"packing": True, "max_length": 24},
        {"packing": True, "max_length": 24, "pad_to_multiple_of": 16},
    ],
    ids=str,
)
def test_texts_that_trl_joins_are_measured_one_by_one(options):
    data, words = datasets.Dataset.from_list(texts()), tokenizer()
    words.eos_token = "[MASK]"
    arguments = SFTConfig("run", **QUIET, **options, max_steps=1, bf16=False, model_init_kwargs={"token": "swordfish"})
    trainer = SFTTrainer(llama(), arguments, train_dataset=data, eval_dataset=data, processing_class=words)
    callback = watched(trainer, pooling="mean")
    trainer.train()
    assert_each_text_is_a_sample(callback.history[0])
    assert load_run("run").settings["model_init_kwargs.token"] == "***"


@pytest.mark.parametrize("is_stream", [False, True])
def test_so_are_flattened_texts_under_lightning(is_stream):
    class Model(m.NoForward):
        def loss(self, batch):
            return self.net(**batch).loss

    data = datasets.Dataset.from_list(texts())
    loader = DataLoader(data.to_iterable_dataset() if is_stream else data, 8, collate_fn=DataCollatorWithFlattening())
    m.make_trainer(callback := monitor(pooling="mean"), max_epochs=1).fit(Model(llama()), loader)
    assert_each_text_is_a_sample(callback.history[0], "net.")


def test_a_collator_that_holds_the_model_is_not_copied():
    config = T5Config(vocab_size=15, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    base = T5ForConditionalGeneration(config)
    data = [text | {"labels": text["input_ids"][:3]} for text in texts()]
    model = get_peft_model(base, LoraConfig(task_type="SEQ_2_SEQ_LM"))
    trainer = Trainer(
        model, TrainingArguments("run", **QUIET, max_steps=1), DataCollatorForSeq2Seq(tokenizer(), base), data
    )
    gc.collect()
    before = sum(type(each) is T5ForConditionalGeneration for each in gc.get_objects())
    assert steps(trained(trainer)) == [0, 1]
    assert sum(type(each) is T5ForConditionalGeneration for each in gc.get_objects()) == before


def test_an_integration_gets_only_keys_of_our_own():
    integration = MLflowCallback.__new__(MLflowCallback)
    vars(integration).update(
        _ml_flow=MagicMock(), _initialized=True, _async_log=False, _auto_end_run=False, _log_artifacts=False
    )
    (trainer := make("run", max_steps=4)).add_callback(integration)
    trained(trainer)
    logged = [call.kwargs["metrics"] for call in integration._ml_flow.log_metrics.call_args_list]
    ours = [row for row in logged if "geometry_overview/cka_to_start" in row]
    assert len(ours) == 2 and all(key.startswith("geom") for row in ours for key in row)


def test_a_resume_takes_up_the_curves_of_the_checkpoint_that_it_loads():
    first, other = trained(make("a")), trained(make("b", learning_rate=0.5))
    resumed = trained(make("b"), resume_from_checkpoint="a/checkpoint-8")
    assert curve(resumed) == pytest.approx(curve(first)) != curve(other)

    shutil.copy("b/checkpoint-4/geometry.pt", "a/checkpoint-4")
    with pytest.warns(GeometryWarning, match="start anew.*other weights"):
        assert steps(trained(make("c"), resume_from_checkpoint="a/checkpoint-4")) == [4, 8, 12]
    Path("a/checkpoint-4/geometry.pt").unlink()
    with pytest.warns(GeometryWarning, match="start anew.*has no geometry.pt"):
        assert steps(trained(make("d"), resume_from_checkpoint="a/checkpoint-4")) == [4, 8, 12]


@pytest.mark.parametrize(("hook", "step"), [("on_step_begin", 6), ("on_optimizer_step", 7)])
def test_a_checkpoint_on_preemption_continues_the_curves(hook, step):
    first = make("run", enable_jit_checkpoint=True, save_strategy="no")
    (jit,) = [each for each in first.callback_handler.callbacks if isinstance(each, JITCheckpointCallback)]
    first.callback_handler.callbacks.insert(0, At(hook, step, jit.jit_manager._enable_checkpoint))
    trained(first)
    assert steps(trained(make("run"), resume_from_checkpoint=True)) == steps(load_run("run")) == [0, 4, 8, 12]


def test_each_trial_of_a_search_is_a_run_of_its_own():
    class Trial(dict):
        params = property(dict)

    first = make("search", num_train_epochs=1)
    trainer = Trainer(None, first.args, None, first.train_dataset, model_init=lambda: copy.deepcopy(first.model))
    trainer.hp_search_backend, trainer.hp_space = HPSearchBackend.OPTUNA, lambda trial: trial.params
    watched(trainer)
    for number, rate in enumerate([0.1, 0.2]):
        (trial := Trial(learning_rate=rate)).number = number
        trainer.train(trial=trial)
        run = load_run(f"search/_geometry/run-{number}")
        assert (run.name, run.settings["learning_rate"], steps(run)) == (f"search/run-{number}", str(rate), [0, 4])
        assert Path(f"search/run-{number}/checkpoint-4/geometry.pt").exists()
    assert set(reporting.table("search")["run"]) == {"search/run-0", "search/run-1"}


def test_early_stopping_after_an_epoch_ends_with_a_measurement_of_the_last_weights():
    best = {"eval_strategy": "epoch", "save_strategy": "best", "metric_for_best_model": "loss"}
    trainer = make("run", **best, load_best_model_at_end=True, greater_is_better=True, learning_rate=0.3)
    callback, last = watched(trainer, every_n_steps=100), []
    trainer.add_callback(EarlyStoppingCallback(1, early_stopping_threshold=10))
    trainer.add_callback(At("on_epoch_end", 8, lambda: last.append(copy.deepcopy(trainer.model))))
    trainer.train()
    expected = measure(last[0], trainer.data_collator(trainer.eval_dataset))
    assert steps(callback) == [0, 8]
    assert_same_scalars(callback.history[-1], expected, 1e-3, but=["cka_to_start"])


@pytest.mark.parametrize("failing_step", [0, 5])
def test_only_attempts_of_the_batch_size_finder_that_trained_leave_a_run(failing_step):
    trainer = make("run", auto_find_batch_size=True, num_train_epochs=2, save_strategy="no")

    def run_out():
        if trainer._train_batch_size > (5 if failing_step == 0 else 7):
            raise RuntimeError("CUDA out of memory.")

    trainer.add_callback(At("on_step_begin", failing_step, run_out))
    callback = trained(trainer)
    earlier = [(steps(run), run.status) for run in map(load_run, Path("run/_geometry").glob("previous-*"))]
    assert earlier == ([([0, 4], "ended for lack of memory")] if failing_step else [])
    assert steps(load_run("run")) == steps(callback) == [0, trainer.state.global_step // 2, trainer.state.global_step]
    assert callback.history[-1].scalars["input"]["cka_to_start"] <= 1 and callback.history[0].maps


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_is_stored_as_the_runs_end(kind):
    def fail():
        raise kind

    (trainer := make("run")).add_callback(At("on_step_begin", 5, fail))
    watched(trainer, report=True)
    with pytest.raises(kind):
        trainer.train()
    assert (steps(load_run("run")), load_run("run").status) == ([0, 4], f"ended with {kind.__name__}")
    assert f"ended with {kind.__name__}" in Path("run/_geometry/report.html").read_text()


def test_two_callbacks_keep_their_files_apart():
    for resumed in (None, "run/checkpoint-4"):
        trainer = make("run", num_train_epochs=2)
        watched(trainer, layers="bert.pooler"), watched(trainer, layers="bert.encoder")
        trainer.train(resumed)
    for folder, layer in {"_geometry": "bert.pooler", "_geometry-2": "bert.encoder"}.items():
        assert [snapshot.features_layer for snapshot in load_run(f"run/{folder}").history] == [layer] * 3


def test_a_trainer_with_the_callback_can_be_pickled_as_ray_does():
    GradientState._reset_state()  # All Trainers share it, and one that failed leaves weak references there.
    watched(trainer := make("run", max_steps=1))
    copied = pickle.loads(pickle.dumps(trainer))
    copied.train()
    assert steps(copied.callback_handler.callbacks[-1]) == [0, 1] and trainer.state.global_step == 0


@pytest.mark.download
def test_a_lora_fine_tune_of_distilgpt2_with_trl_is_the_same_with_it():
    lines = [line for line in (Path(__file__).parents[1] / "LICENSE").read_text().splitlines() if len(line) > 30]
    data, results = datasets.Dataset.from_dict({"text": lines}), []
    for is_watched in (False, True):
        set_seed(0)
        arguments = SFTConfig("run", **QUIET, max_steps=3, logging_steps=1, per_device_train_batch_size=4, bf16=False)
        adapters = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        trainer = SFTTrainer("distilbert/distilgpt2", arguments, train_dataset=data, peft_config=adapters)
        callback = watched(trainer, random_baseline=True) if is_watched else None
        trainer.train()
        logs = [
            {key: value for key, value in row.items() if not key.endswith(("runtime", "second"))}
            for row in trainer.state.log_history
        ]
        results.append((logs, trainer.model.state_dict()))
    assert results[0][0] == results[1][0] and steps(callback) == [0, 3]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)
