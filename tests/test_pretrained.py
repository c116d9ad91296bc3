"""Published models, with no options. Run with `-m download`."""

from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

from lightning_geom import measure
from lightning_geom.experiments import initialisation, models
from tests import models as m
from tests.models import monitor, steps
from tests.reference import assert_same_scalars

pytestmark = pytest.mark.download

RESNET, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"


def test_timm_resnet():
    import timm

    net, x = timm.create_model(f"hf_hub:{RESNET}", pretrained=True), torch.randn(16, 3, 64, 64)
    ours = models.resnet18((3, 64, 64), 1000)
    initialisation.pretrained(ours, "resnet18", RESNET)
    torch.testing.assert_close(ours.eval()(x), net.eval()(x))

    callback = monitor(random_baseline=True)
    m.make_trainer(callback, max_epochs=1).fit(m.Plain(net.train()), m.loader((x, torch.arange(16) % 2), 8))
    layers = list(callback.history[0].scalars)
    assert (
        steps(callback) == [0, 2]
        and len(layers) >= 17
        and {f"net.layer{k}.{j}" for k in range(1, 5) for j in (0, 1)} <= set(layers)
    )
    assert (layers[1], layers[-1]) == ("net.act1", "net.global_pool")
    stages = (callback.baseline, *callback.history)
    assert len({snapshot.scalars[layers[-1]]["angle_ratio"] for snapshot in stages}) == 3

    grey = models.resnet18((1, 64, 64), 10)
    initialisation.pretrained(grey, "resnet18", RESNET)
    torch.testing.assert_close(grey.eval()[:-1](x[:, :1]), ours[:-1](x[:, :1].expand_as(x)), rtol=1e-3, atol=1e-3)


class Sentences(m.NoForward):
    def __init__(self):
        from transformers import AutoModel

        super().__init__(AutoModel.from_pretrained(MINILM).train())
        self.head = nn.Linear(384, 3)

    def loss(self, batch):
        mask = batch["attention_mask"]
        tokens = self.net(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
        return nn.functional.cross_entropy(
            self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, True)), batch["labels"]
        )


def test_minilm_on_padded_text():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    topics, endings = (
        ["The cat", "A stock market", "Heavy rain"],
        [
            "",
            " was here",
            " came back late last night",
            " is what we all saw",
            " again",
            " never stops for anyone at all",
        ],
    )
    samples = [(topic + ending, label) for label, topic in enumerate(topics) for ending in endings]

    def first_snapshot(batch_size, **padding):
        def collate(rows):
            batch = tokenizer([text for text, _ in rows], return_tensors="pt", **padding)
            batch["labels"] = torch.tensor([label for _, label in rows])
            return batch

        torch.manual_seed(0)
        callback = monitor()
        # In float32, the model's own rounding depends on the padding, and can swap two ranks of `angle_order`.
        trainer = m.make_trainer(callback, max_steps=2, precision="64-true")
        trainer.fit(Sentences(), m.loader(samples, batch_size, collate_fn=collate))
        assert callback.history[-1].scalars["net.encoder.layer.5"]["cka_to_start"] < 1 - 1e-4
        return callback.history[0]

    snapshot = first_snapshot(6, padding=True)
    assert {f"net.encoder.layer.{k}" for k in range(6)} <= set(snapshot.scalars)
    assert snapshot.scalars["net.encoder.layer.5"]["knn_accuracy"] > 0.8
    assert_same_scalars(snapshot, first_snapshot(4, padding="max_length", max_length=32))


def test_gpt2s_first_token_does_not_read_as_a_collapse():
    from transformers import AutoModel, AutoTokenizer

    tokenizer, net = (kind.from_pretrained("distilbert/distilgpt2") for kind in (AutoTokenizer, AutoModel))
    tokenizer.pad_token = tokenizer.eos_token
    words = " ".join(topics.values()).split()
    texts = [" ".join(words[500 * k : 500 * k + 4 + k % 9]) for k in range(48)]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    robust, plain = (measure(net, batch, pooling=pooling).scalars["h.3"] for pooling in (None, "mean"))
    assert robust["participation_ratio"] > 10 > 2 > plain["participation_ratio"] and robust["outlier_ratio"] > 500
