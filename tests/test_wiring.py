"""Mistakes in a model or its loss, each in several spellings, beside what only looks like them. All show at step 0."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryMonitor, GeometryWarning, Tracker, measure
from tests import models as m

pytestmark = pytest.mark.filterwarnings("ignore:.*(draws random numbers.*without such draws|does not mix samples)")


class Net(nn.Module):
    """Runs `function(self, *inputs)`, with these parts as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def lit(net, loss=F.cross_entropy):
    model = m.Plain(net)
    model.loss = lambda batch: loss(model.net(batch["x"]), batch["label"])
    return model


def own_loss(net):
    model = m.Plain(net.eval())
    model.loss = lambda batch: model.net(input_ids=batch["x"], labels=batch["label"]).loss
    return model


def dicts(x, y):
    return [{"x": a, "label": b} for a, b in zip(x, y, strict=True)]


def classes():
    return dicts(*m.vectors())


def numbers():
    x = m.vectors()[0]
    return dicts(x, x[:, 0] * x[:, 1])


def binary():
    x, y = m.vectors(classes=2)
    return dicts(x, y.float())


def sequences():
    return dicts(torch.randn(48, 6, 8), m.vectors()[1])


def texts(labels):
    ids = torch.randint(1, 20, (48, 13))
    return dicts(*{"next": (ids[:, :-1], ids[:, 1:]), "same": (ids, ids), "class": (ids, m.vectors()[1])}[labels])


def found(model, data):
    tracker = Tracker(model, m.loader(data))
    tracker.measure()
    return tracker.findings


def ending(*last, outputs=3):
    return nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, outputs), *last)


def bert(change=lambda net: None, kind=transformers.BertForSequenceClassification):
    sizes = {"vocab_size": 21, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    net = kind(transformers.BertConfig(**sizes, intermediate_size=24, num_labels=3))
    change(net)
    return own_loss(net)


def head_with(*last):
    return lambda net: setattr(net, "classifier", nn.Sequential(net.classifier, *last))


def by_hand(out, y):
    return -out.softmax(1).log()[torch.arange(len(y)), y].mean()


def one_output(loss):
    return lambda out, y: loss(out[:, 0], y)


def reader(to_time_first):
    def run(net, x):
        return net.head(net.lstm(to_time_first(x))[0][-1])

    return lit(Net(run, lstm=nn.LSTM(8, 12), head=nn.Linear(12, 3)))


def encoder(batch_first):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first)
    return lit(Net(lambda net, x: net.head(net.block(x).mean(1)), block=block, head=nn.Linear(8, 3)))


def between(function, **parts):
    return lit(
        Net(lambda net, x: net.b(function(net, net.a(x).tanh())), a=nn.Linear(8, 40), b=nn.Linear(40, 3), **parts)
    )


def next_token(mix, **parts):
    net = Net(
        lambda net, ids: net.head(mix(net, net.embed(ids))), embed=nn.Embedding(21, 8), head=nn.Linear(8, 21), **parts
    )
    return lit(net, lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()))


def attention(is_causal):
    def mix(net, h):
        return h + F.scaled_dot_product_attention(*net.qkv(h).chunk(3, -1), is_causal=is_causal)

    return next_token(mix, qkv=nn.Linear(8, 24))


def convolution(left):
    return next_token(lambda net, h: net.conv(F.pad(h.mT, (left, 2 - left))).mT.relu(), conv=nn.Conv1d(8, 8, 3))


def forecaster(bidirectional):
    rnn = nn.GRU(8, 6, batch_first=True, bidirectional=bidirectional)
    model = m.Plain(Net(lambda net, x: net.head(net.rnn(x)[0]), rnn=rnn, head=nn.Linear(6 + 6 * bidirectional, 8)))
    model.loss = lambda batch: F.mse_loss(model.net(batch["x"][:, :-1]), batch["x"][:, 1:])
    return model


def gpt():
    config = transformers.GPT2Config(vocab_size=21, n_embd=16, n_layer=1, n_head=2, n_positions=13)
    return own_loss(transformers.GPT2LMHeadModel(config))


def batch_softmax():
    return Net(lambda _, h: h.softmax(0))


def always_dropout():
    return Net(lambda _, h: F.dropout(h, 0.3))


def listed(container):
    def run(net, x):
        return net.head(net.hidden[0](x).relu())

    return lit(Net(run, hidden=container([nn.Linear(8, 24)]), head=nn.Linear(24, 3)))


def balanced_mse(out, y):
    return F.cross_entropy(-((out - y[None]) ** 2), torch.arange(len(y)))


# By name: the model, its data, and then for a mistake its kind, its layer and words of its message.
LOSS, MIXED, FUTURE, DROPOUT = "wrong_loss_input", "mixed_samples", "sees_future", "dropout_in_eval"
MISTAKES = {
    "Softmax module": (
        lambda: lit(ending(nn.Softmax(1)), nn.CrossEntropyLoss()),
        classes,
        LOSS,
        "net.3",
        "probabilities",
    ),
    "softmax in the step": (
        lambda: lit(ending(), lambda out, y: F.cross_entropy(out.softmax(1), y)),
        classes,
        LOSS,
        "net.2",
        "probabilities",
    ),
    "softmax and loss by hand": (
        lambda: lit(ending(), lambda out, y: by_hand(out.exp() / out.exp().sum(1, keepdim=True), y)),
        classes,
        LOSS,
        "net.2",
        "probabilities",
    ),
    "softmax in BERT": (
        lambda: bert(head_with(nn.Softmax(-1))),
        lambda: texts("class"),
        LOSS,
        "net.classifier.1",
        "probabilities",
    ),
    "two sigmoids": (
        lambda: lit(ending(nn.Sigmoid(), outputs=1), one_output(F.binary_cross_entropy_with_logits)),
        binary,
        LOSS,
        "net.3",
        "probabilities",
    ),
    "ReLU module": (lambda: lit(ending(nn.ReLU())), classes, LOSS, "net.3", "rectified"),
    "clamp": (
        lambda: lit(ending(), lambda out, y: F.cross_entropy(out.clamp(min=0), y)),
        classes,
        LOSS,
        "net.2",
        "rectified",
    ),
    "logits into nll": (lambda: lit(ending(), F.nll_loss), classes, LOSS, "net.2", "log-probabilities but gets logits"),
    "softmax into nll": (
        lambda: lit(ending(nn.Softmax(1)), nn.NLLLoss()),
        classes,
        LOSS,
        "net.3",
        "gets probabilities",
    ),
    "broadcast in MSELoss": (lambda: lit(ending(outputs=1), nn.MSELoss()), numbers, LOSS, "net.2", "(3, 1) against"),
    "broadcast in l1_loss": (lambda: lit(ending(outputs=1), F.l1_loss), numbers, LOSS, "net.2", "broadcasts"),
    "broadcast by hand": (
        lambda: lit(ending(outputs=1), lambda out, y: (y[:, None] - out[:, 0]).square().mean()),
        numbers,
        LOSS,
        "net.2",
        "broadcasts",
    ),
    "view for permute": (lambda: reader(lambda x: x.view(6, -1, 8)), sequences, MIXED, "net.lstm", "before this layer"),
    "batch_first": (lambda: encoder(False), sequences, MIXED, "net.block.self_attn", "in this layer"),
    "mean over the batch": (lambda: between(lambda _, h: h - h.mean(0)), classes, MIXED, "net.b", "before this layer"),
    "softmax over the batch in BERT": (
        lambda: bert(lambda net: setattr(net, "dropout", batch_softmax())),
        lambda: texts("class"),
        MIXED,
        "net.dropout",
        "in this layer",
    ),
    "no causal mask": (lambda: attention(False), lambda: texts("next"), FUTURE, "net.head", "causal mask"),
    "padding on both sides": (lambda: convolution(1), lambda: texts("next"), FUTURE, "net.head", "shifted by one"),
    "bidirectional forecaster": (lambda: forecaster(True), sequences, FUTURE, "net.head", "bidirectional"),
    "BERT as a language model": (
        lambda: bert(kind=transformers.BertLMHeadModel),
        lambda: texts("same"),
        FUTURE,
        "net.cls.predictions.decoder",
        "can read its target",
    ),
    "F.dropout": (lambda: between(lambda _, h: F.dropout(h)), classes, DROPOUT, "net.a.activation", "self.training"),
    "Dropout built in forward": (
        lambda: between(lambda _, h: nn.Dropout(0.2)(h)),
        classes,
        DROPOUT,
        "net.a.activation",
        "__init__",
    ),
    "dropout by hand": (
        lambda: between(lambda _, h: h * (torch.rand_like(h) > 0.2) / 0.8),
        classes,
        DROPOUT,
        "net.a.activation",
        "random",
    ),
    "dropout in BERT": (
        lambda: bert(lambda net: setattr(net, "dropout", always_dropout())),
        lambda: texts("class"),
        DROPOUT,
        "net.bert",
        "random",
    ),
    "plain list": (lambda: listed(list), classes, "not_learning", "net.hidden[0]", "ModuleList"),
    "plain dict": (
        lambda: listed(lambda parts: dict(enumerate(parts))),
        classes,
        "not_learning",
        "net.hidden[0]",
        "ModuleDict",
    ),
    "plain tensor": (
        lambda: between(lambda net, h: h @ net.w, w=torch.randn(40, 40).requires_grad_()),
        classes,
        "not_learning",
        "net.w",
        "register",
    ),
}
SOUND = {
    "log-softmax before cross-entropy": (lambda: lit(ending(nn.LogSoftmax(1))), classes),
    "log-softmax before nll": (lambda: lit(ending(nn.LogSoftmax(1)), F.nll_loss), classes),
    "focal loss": (
        lambda: lit(ending(), lambda out, y: F.nll_loss((1 - out.softmax(1)) ** 2 * out.log_softmax(1), y)),
        classes,
    ),
    "loss by hand": (lambda: lit(ending(), by_hand), classes),
    "sigmoid before plain BCE": (
        lambda: lit(ending(nn.Sigmoid(), outputs=1), one_output(F.binary_cross_entropy)),
        binary,
    ),
    "loss over pairs": (lambda: lit(ending(outputs=1), balanced_mse), numbers),
    "quantiles": (lambda: lit(ending(), lambda out, y: (y[:, None] - out).abs().mean()), numbers),
    "ReLU on a regression": (lambda: lit(ending(nn.ReLU(), outputs=1), one_output(F.mse_loss)), numbers),
    "permute": (lambda: reader(lambda x: x.permute(1, 0, 2)), sequences),
    "batch first": (lambda: encoder(True), sequences),
    "batch statistics": (
        lambda: between(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(40, track_running_stats=False)),
        classes,
    ),
    "mixup of features": (lambda: between(lambda _, h: 0.7 * h + 0.3 * h[torch.arange(len(h)).roll(1)]), classes),
    "graph of samples": (lambda: between(lambda _, h: (h @ h.T).softmax(1) @ h), classes),
    "causal mask": (lambda: attention(True), lambda: texts("next")),
    "causal convolution": (lambda: convolution(2), lambda: texts("next")),
    "causal forecaster": (lambda: forecaster(False), sequences),
    "GPT-2": (gpt, lambda: texts("same")),
    "masked language model": (lambda: bert(kind=transformers.BertForMaskedLM), lambda: texts("same")),
    "BERT": (bert, lambda: texts("class")),
    "dropout in training only": (lambda: between(lambda net, h: F.dropout(h, 0.5, net.training)), classes),
    "noise of a VAE": (lambda: between(lambda _, h: h + torch.randn_like(h) * h.exp()), classes),
    "masked inputs": (lambda: lit(Net(lambda net, x: net.inner(F.dropout(x)), inner=ending())), classes),
    "ModuleList": (lambda: listed(nn.ModuleList), classes),
    "frozen in a list": (lambda: listed(lambda parts: [parts[0].requires_grad_(False)]), classes),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_before_the_first_update(name):
    model, data, kind, layer, words = MISTAKES[name]
    (finding,) = found(model(), data())
    assert (finding.kind, finding.layers[0], finding.step) == (kind, layer, 0) and words in finding.message


@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_one_is_not(name):
    model, data = SOUND[name]
    assert found(model(), data()) == []


@pytest.mark.parametrize("name", ["Softmax module", "view for permute", "no causal mask", "F.dropout"])
def test_on_a_device(name, device):
    model, data, kind, *_ = MISTAKES[name]
    assert [finding.kind for finding in found(model().to(device), data())] == [kind]


def fit(model, **options):
    callback = GeometryMonitor(report=False, **options)
    m.make_trainer(callback).fit(model, m.loader(classes(), shuffle=True), m.loader(classes()))
    return [(finding.kind, finding.layers[0]) for finding in callback.findings]


def test_a_layer_that_is_built_in_forward_is_never_trained_unlike_a_listed_one_in_the_optimiser():
    assert fit(between(lambda _, h: nn.Linear(40, 40)(h))) == [("not_learning", "a layer that no module holds")]
    model = listed(list)
    model.configure_optimizers = lambda: torch.optim.SGD([*model.parameters(), *model.net.hidden[0].parameters()], 0.1)
    assert fit(model) == []


def test_the_loss_of_training_is_checked_if_validation_has_none():
    class OnlyAccuracy(m.Plain):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch["x"]), batch["label"])

        def validation_step(self, batch, _):
            self.log("accuracy", (self.net(batch["x"]).argmax(1) == batch["label"]).float().mean(), batch_size=1)

    assert fit(OnlyAccuracy(ending(nn.Softmax(1)))) == [(LOSS, "net.3")]


@pytest.mark.parametrize("name", ["F.dropout", "mean over the batch"])
def test_where_no_finding_tells_of_it_a_warning_does_and_advises_no_forward_fn(name):
    model, data, kind, *_ = MISTAKES[name]
    for run in (lambda: measure(model(), m.loader(data())), lambda: fit(model(), ignore=[kind])):
        with pytest.warns(GeometryWarning) as caught:
            run()
        assert not any("forward_fn" in str(warning.message) for warning in caught)
