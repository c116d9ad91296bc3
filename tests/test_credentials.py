"""With no options set, no credential and no sample reaches a logger, and no credential a file or a message."""

import json
import logging
import random
import shutil
import string
from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from torch import nn

from lightning_geom import BoundaryScan, GeometryMonitor, GeometryWarning, Tracker, audit
from lightning_geom._credentials import public_settings, public_text
from lightning_geom.reporting import load_run, write_report
from tests import models as m
from tests.wandb_file import offline_runs

SECRET = "swordfish"
LEAKS = {
    "api_key": SECRET,
    "hfToken": SECRET,
    "OPENAI_API_KEY": SECRET,
    "aws-secret-access-key": SECRET,
    "db_password": 1234567,
    "model_init_kwargs": {"use_auth_token": SECRET},
    "credentials": {"user": SECRET, "others": [SECRET]},
    "headers": {"Authorization": f"Basic {SECRET}"},
    "database": f"postgresql://me:{SECRET}@host/data",
    "remote": f"https://{SECRET}@host/repo.git",
    "shards": [f"https://host/0.tar?X-Amz-Signature={SECRET}"],
    "command": f"fetch --token {SECRET} --fast",
    "arguments": ["--fast", "--api-key", SECRET],
    "connection": f"Account=me;AccountKey={SECRET};Port=1",
    "json": json.dumps({"private_key": f"a {SECRET}"}),
    "long": f"https://me:{SECRET}{'x' * 200}@host",
    "issued": f"hf_{SECRET}{SECRET}",
}
ORDINARY = {
    "max_tokens": 512,
    "use_auth_token": True,
    "hub_token": None,
    "tokenizer": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "token_pooling": "mean",
    "key_size": 64,
    "author": "me",
    "passes": 3,
    "architectures": ["Wav2Vec2ForSequenceClassification", "XLMRobertaForQuestionAnswering"],
    "path": "s3://bucket/epoch=2-step=3.ckpt",
}


def stored(folder="."):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.parametrize("name", LEAKS)
def test_a_credential_is_hidden(name):
    shown = str(public_settings({name: LEAKS[name]}))
    assert SECRET not in shown and "1234567" not in shown and name in shown


def test_ordinary_settings_are_kept():
    assert public_settings(ORDINARY) == ORDINARY


@pytest.mark.parametrize("letters", [string.hexdigits[:16], string.ascii_letters + string.digits])
def test_a_random_key_is_hidden_under_any_name(letters):
    generator = random.Random(0)
    assert {public_text("".join(generator.choices(letters, k=40))) for _ in range(300)} == {"***"}


def test_the_value_of_a_credential_in_the_environment_is_hidden(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", SECRET)
    assert public_settings({"login": f"me and {SECRET}"}) == {"login": "me and ***"}


class Configured(m.Plain):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters()


def test_hyperparameters_reach_the_files_without_their_credentials():
    m.make_trainer(GeometryMonitor(dirpath="run"), max_epochs=1).fit(Configured(**LEAKS, **ORDINARY), m.loader())
    settings = load_run("run").settings
    assert SECRET.encode() not in stored() and (settings["max_tokens"], settings["api_key"]) == ("512", "***")


def test_a_report_does_not_show_the_credentials_of_a_stored_run_or_its_hydra_config():
    for name in "ab":
        shutil.copytree(Path(__file__).parent / "format_1", f"{name}/geometry")
        heading = {"format": 1, "id": name, "name": name, "settings": {"hub.token": SECRET + name, "max_tokens": "5"}}
        Path(f"{name}/geometry/run.json").write_text(json.dumps(heading))
        Path(f"{name}/.hydra").mkdir()
        Path(f"{name}/.hydra/config.yaml").write_text(f"api_key: {SECRET}{name}")
    write_report("a", "b", path="both.html")
    assert SECRET not in Path("both.html").read_text()
    assert load_run("a").settings == {"hub.token": "***", "max_tokens": "5", "api_key": "***"}


def test_an_error_that_quotes_a_credential_is_warned_of_and_stored_without_it():
    class Failing(m.Plain):
        def forward(self, x):
            raise ConnectionError(f"401 for https://host/model?key={SECRET}")

    trainer = m.make_trainer(GeometryMonitor(forward_fn=lambda module, batch: module(batch[0])), max_epochs=1)
    with pytest.warns(GeometryWarning, match=r"401 for https://host/model\?\*\*\*") as caught:
        trainer.fit(Failing(), m.loader())
    trainer.save_checkpoint("model.ckpt")
    assert not any(SECRET in str(warning.message) for warning in caught)
    assert SECRET.encode() not in stored() and b"401 for" in stored()


def test_the_password_in_a_folders_url_is_used_and_never_shown(caplog, tmp_path):
    url = f"memory://me:{SECRET}@host/{tmp_path.name}"
    trainer = m.make_trainer(callback := GeometryMonitor(dirpath=url), max_epochs=1)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        trainer.fit(m.Plain(), m.loader(m.Stream()))
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    trainer.save_checkpoint("model.ckpt")
    assert callback.dirpath == url and len(load_run(url).history) == 2
    assert "Report: memory://***@host" in caplog.text and SECRET not in caplog.text
    assert SECRET.encode() not in stored()
    assert Tracker(m.mlp(), m.vectors(), dirpath=url).dirpath == url
    assert SECRET not in str(audit(m.mlp(), m.vectors(), dirpath=f"{url}-audit", report=False, verbose=False))


class Files(torch.utils.data.TensorDataset):
    samples = [(f"patients/name-{number}.png", number % 3) for number in range(48)]


@pytest.mark.parametrize("log_samples", [False, True])
def test_wandb_gets_samples_only_on_request(log_samples, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("lightning_geom.callbacks.scan.rank_zero_info", said.append)
    model = m.Plain(nn.Sequential(nn.Flatten(), nn.Linear(16, 30), nn.ReLU(), nn.Linear(30, 3)))
    # The scan comes first, so that the monitor's last drawing finds its files.
    callbacks = [BoundaryScan(dirpath="local", **({"log_samples": True} if log_samples else {}))]
    callbacks.append(GeometryMonitor(dirpath="local", log="overview"))
    trainer = m.make_trainer(*callbacks, logger=WandbLogger(experiment=wandb.init(dir=tmp_path)), max_epochs=1)
    try:
        trainer.fit(model, m.loader(Files(torch.rand(48, 1, 4, 4), torch.arange(48) % 3)))
    finally:
        wandb.finish()
    (run,) = offline_runs(tmp_path)
    tables = {key for row in run.history for key in row if "audit" in key or "hardest" in key}
    assert (tables == {"geometry_audit/counts"}) != log_samples and "geometry_audit/counts" in tables
    assert (b"patients/" in stored(run.files)) == ("patients/" in "".join(said)) == log_samples
    page = next(iter(run.curve("geometry/report").values()))["path"]
    uploaded, local = (run.files / page).read_text(), Path("local/report.html").read_text()
    for private in ("patients/", '"colours":['):
        assert private in local and private not in uploaded
