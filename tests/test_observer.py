"""The observer of real steps: what it counts, against plain torch, and that it only looks."""

import gc
import logging
import math
import weakref
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.counting import counted
from lightning_geom import FindingError, GeometryMonitor, GeometryWarning, Tracker
from lightning_geom.functional._splits import twin_statistics
from lightning_geom.reporting import load_run
from lightning_geom.reporting.summary import first_steps
from lightning_geom.training import graph, observer
from lightning_geom.training.record import guess_loss, mean_loss
from lightning_geom.training.targets import read_tokens
from tests import models as m


def train(loss_of, steps=21, net=None, clears=True, watched=True, optimizer=torch.optim.Adam, **options):
    """Train on one fixed batch, and return the tracker and the network."""
    torch.manual_seed(0)
    net, (x, y) = net or nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)), m.vectors()
    tracker, optimizer = Tracker(net, (x, y), **options), optimizer(net.parameters())
    for step in range(1, steps + 1):
        loss = loss_of(net, x.to(next(net.parameters()).device), y.to(next(net.parameters()).device), step)
        if watched:
            tracker.observe(loss, optimizer)
        if clears:
            optimizer.zero_grad(set_to_none=clears is True)
        loss.backward()
        optimizer.step()
    return tracker, net


def classify(net, x, y, _):
    return F.cross_entropy(net(x), y)


def record(tracker):
    return tracker._record().steps


def still(parameters):
    return torch.optim.SGD(parameters, 0.0)


def first_column(y):
    return (y == 0).float()


LOSSES = {
    "cross_entropy": (lambda out, y: F.cross_entropy(out, y), math.log(3)),
    "cross_entropy, summed and scaled": (
        lambda out, y: F.cross_entropy(out, y, reduction="none").sum() / 48,
        math.log(3),
    ),
    "binary_cross_entropy": (lambda out, y: F.binary_cross_entropy(out[:, 0].sigmoid(), first_column(y)), 0.63651),
    "binary_cross_entropy_with_logits": (
        lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], first_column(y)),
        0.63651,
    ),
    "mse_loss": (lambda out, y: F.mse_loss(out[:, 0], y.float()), 2 / 3),
    "huber_loss": (lambda out, y: F.huber_loss(out[:, 0], y.float()), 1 / 3),
    "smooth_l1_loss": (lambda out, y: F.smooth_l1_loss(out[:, 0], y.float()), 1 / 3),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_term_and_its_constant_guess(name):
    loss, guess = LOSSES[name]
    tracker, net = train(lambda net, x, y, _: loss(net(x), y), optimizer=still)
    (term,), expected = record(tracker).terms, loss(net(m.vectors()[0]), m.vectors()[1]).item()
    assert term["name"] == name.partition(",")[0] and term["first"]["counted"] == 20 * 48
    assert mean_loss(term["first"]) == pytest.approx(expected, rel=1e-5) == record(tracker).blocks[0]["loss"]
    assert guess_loss(term, term["first"]) == pytest.approx(guess, rel=1e-4)


@pytest.mark.parametrize("ignored", [-100, 1])
def test_ignored_targets_and_pixels(ignored):
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    target = torch.tensor([0, 2, ignored, 2]).expand(2, 4, 4)
    (node,) = graph.term_nodes(3 * F.cross_entropy(logits, target, ignore_index=ignored))
    found = graph.compared(node)
    assert found.ignored == ignored and found.target.equal(target) and found.output.equal(logits.log_softmax(1))


def test_a_model_without_a_score_gets_that_of_its_real_steps():
    ids = torch.arange(16 * 33).view(16, 33) % 50
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 5000))
    tracker, optimizer = Tracker(net, ids[:, :-1]), torch.optim.Adam(net.parameters(), 0.02)
    tracker.measure(0)
    losses, accuracies = [], []
    for step in range(1, 21):
        logits = net(ids[:, :-1])
        tracker.observe(loss := F.cross_entropy(logits.transpose(1, 2), ids[:, 1:]), optimizer)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        accuracies.append((logits.argmax(2) == ids[:, 1:]).float().mean().item())
        if step in (7, 20):
            tracker.measure(step)
    assert tracker.history[0].output == {} and "(an even guess: 8.52)" in first_steps(record(tracker))["loss"]
    for snapshot, steps in zip(tracker.history[1:], (slice(7), slice(7, 20)), strict=True):
        expected = {"training_loss": fmean(losses[steps]), "training_accuracy": fmean(accuracies[steps])}
        assert snapshot.output == pytest.approx(expected) and expected["training_accuracy"] > 0


@pytest.mark.parametrize(
    ("loss", "guess"),
    [(F.binary_cross_entropy_with_logits, math.log(2)), (lambda out, y: F.mse_loss(y, out), 1 / 4)],
    ids=["binary", "arguments swapped"],
)
def test_a_constant_guess_is_not_fitted_to_each_small_batch(loss, guess):
    tracker, _ = train(lambda net, x, y, step: loss(net(x[:2])[:, 0], torch.full((2,), step % 2.0)))
    (term,) = record(tracker).terms
    assert guess_loss(term, term["first"]) == pytest.approx(guess)


@pytest.mark.parametrize(("epsilon", "kinds"), [(1e-8, ["non_finite"]), (1e-4, [])])
def test_an_epsilon_that_half_precision_loses(epsilon, kinds):
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).half()
    net[0].bias.data[0] = -100  # This unit's gradient is 0.
    tracker, _ = train(
        lambda net, x, *rest: classify(net, x.half(), *rest), net=net, optimizer=partial(torch.optim.Adam, eps=epsilon)
    )
    assert [finding.kind for finding in tracker.findings] == kinds
    assert all("`eps` is 0" in finding.message for finding in tracker.findings)


def test_a_loop_without_an_optimiser_is_told_what_to_pass():
    with pytest.raises(TypeError, match="that it never steps"):
        Tracker(m.mlp(), m.vectors()).observe(torch.ones(()), None)


def test_a_binary_term_is_one_whether_its_targets_are_hard_or_soft():
    def loss(net, x, y, step):
        return F.binary_cross_entropy_with_logits(net(x)[:, 0], first_column(y) * (1 - step % 2 / 10))

    (term,) = record(train(loss)[0]).terms
    assert term["classes"] == 2 and (term["first"]["counted"], sum(term["first"]["sizes"])) == (20 * 48, 10 * 48)


def test_the_pulls_are_the_norms_of_each_terms_gradient():
    def terms(net, x, y):
        out = net(x)
        return out, F.cross_entropy(out, y), 7 * out.square().mean()

    tracker, net = train(lambda net, x, y, _: sum(terms(net, x, y)[1:]), optimizer=still)
    out, *both = terms(net, *m.vectors())
    fits, penalises = (torch.autograd.grad(term, out, retain_graph=True)[0].norm() for term in both)
    assert record(tracker).pulls == pytest.approx([float(penalises / fits)] * 4, rel=1e-5)


def test_tensors_that_hooks_hold_are_not_unpacked():
    unpacked = []

    def loss(net, x, y, _):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: unpacked.append(1) or t):
            return classify(net, x, y, _)

    counts = [(unpacked.clear(), train(loss, watched=watched), len(unpacked))[2] for watched in (False, True)]
    assert counts[0] == counts[1] > 0


VARIANTS = {
    "plain": classify,
    "two terms": lambda net, x, y, step: classify(net, x, y, step) + net(x).square().mean(),
    "checkpointed": lambda net, x, y, _: checkpoint(lambda x: F.cross_entropy(net(x), y), x, use_reentrant=False),
    "autocast": torch.autocast("cpu", torch.bfloat16)(classify),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_weights_are_those_of_a_run_without_it_and_no_hook_stays(name):
    (tracker, watched), (_, plain) = (train(VARIANTS[name], 40, watched=each) for each in (True, False))
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert not any(weight._backward_hooks for weight in watched.parameters())
    assert record(tracker).step >= 30 and tracker.findings == []


def test_it_keeps_no_graph_and_no_sample():
    held = []

    def loss(net, x, y, _):
        out, target = net(x), y.clone()
        held.extend(map(weakref.ref, (out, target)))
        return F.cross_entropy(out, target) + out.square().mean()

    tracker, _ = train(loss, 3)
    gc.collect()
    assert tracker.findings == [] and [each() for each in held] == [None] * 6


def test_only_steps_that_are_watched_closely_or_pooled_wait_for_the_device():
    net, (x, y) = m.mlp(), m.vectors()
    tracker, optimizer = Tracker(net, (x, y)), still(net.parameters())
    waits = []
    for _ in range(200):
        loss = classify(net, x, y, 0)
        waits.append(counted(partial(tracker.observe, loss, optimizer)).waits.total())
        optimizer.zero_grad()
        loss.backward()
    assert all(waits[:20]) and waits[100:].count(0) >= 75


@pytest.mark.slow
def test_a_compiled_model_is_compiled_once():
    graphs = []
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    compiled = torch.compile(net, backend=lambda module, _: graphs.append(1) or module)
    tracker, _ = train(lambda _, x, y, step: F.cross_entropy(compiled(x), y), 40, net)
    assert len(graphs) == 1 and record(tracker).data_terms and record(tracker).updates > 10


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, lambda weights: torch.optim.AdamW(weights, fused=True)])
@pytest.mark.parametrize("clears", [True, "to zeros", False])
def test_stale_gradients(clears, optimizer):
    tracker, _ = train(classify, clears=clears, optimizer=optimizer)
    assert [finding.kind for finding in tracker.findings] == ([] if clears else ["stale_gradients"])
    assert record(tracker).updates == 19


def test_a_generators_loss_leaves_no_stale_gradients_in_the_discriminator():
    net = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 1)])
    (x, _), optimizers = m.vectors(), [torch.optim.Adam(part.parameters()) for part in net]
    tracker = Tracker(net, x)
    for _ in range(11):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            tracker.observe(loss := F.softplus(sign * net[1](net[0](x))).mean(), optimizer)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert tracker.findings == [] and record(tracker).updates >= 8


class Spoilt(m.Plain):
    def __init__(self, origin):
        super().__init__()
        self.origin = origin

    def on_before_batch_transfer(self, batch, _):
        is_due = self.trainer.training and self.global_step == 26 and self.origin == "batch"
        return [batch[0] * (math.nan if is_due else 1), batch[1]]

    def training_step(self, batch, _):
        zero = self.net.fc1.weight.sum() * 0
        extra = {"loss": zero / 0, "gradients": zero.sqrt()}.get(self.origin, 0) if self.global_step == 26 else 0
        return self.loss(batch) + extra


@pytest.mark.filterwarnings("ignore:.*NaN or infinite activations")
@pytest.mark.parametrize(
    ("origin", "words"), [("batch", "The batch"), ("loss", "was NaN"), ("gradients", "was finite")]
)
def test_nan_is_traced_to_its_step_and_its_origin(origin, words):
    callback = m.monitor(strict=False, every_n_epochs=10, metrics="rms")
    m.make_trainer(callback, max_epochs=10).fit(Spoilt(origin), m.loader())
    (finding,) = callback.findings
    assert (finding.kind, finding.step) == ("non_finite", 27) and words in finding.message


def test_copies_under_other_labels_count_and_blank_samples_do_not():
    rows = torch.tensor([1.0, 1, 2, 2, 3, 0, 0, 0, 0, 0])[:, None]
    assert twin_statistics(rows, "ababaababa") == {"twins": 4, "conflicting_twins": 4, "distinct": 0.4}
    assert twin_statistics(rows, "aaabaababa")["conflicting_twins"] == 2


def test_the_labels_of_texts():
    ids = torch.tensor([[5, 6, 1, 1, 1], [5, 6, 7, 8, 1], [5, 6, 7, 1, 1]])
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    labels = ids.clone()
    labels[1] = -100
    found = read_tokens({"input_ids": ids, "attention_mask": mask, "labels": labels}, [1])
    expected = {"texts": 3, "real": 11, "counted": 6, "copies": 6, "empty": 1, "ends": 2, "counted_ends": 1}
    assert found == expected | {"padding": 3, "counted_padding": 3}


class Next(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(50, 8), nn.Linear(8, 50))


@pytest.mark.parametrize(
    ("compared", "words"),
    [
        (lambda net, ids: (net(ids), ids), "learns to copy"),
        (lambda net, ids: (net(ids.T), ids.T), "learns to copy"),
        (lambda net, ids: (net(ids)[:, :-1], ids.roll(-1, 1)[:, 1:]), "shifted twice"),
        (lambda net, ids: (net(ids)[:, :-1], ids[:, 1:]), None),
        (lambda net, ids: (net(ids[:, :-1]), ids[:, 1:]), None),
        (lambda net, ids: (net(ids * (ids % 5 > 0)), ids.where(ids % 5 == 0, -100)), None),
        (lambda net, ids: (net(ids) + net(ids.roll(1, 1)), ids), None),
    ],
    ids=["copy", "copy, time first", "twice", "shifted logits", "shifted inputs", "masked", "encoder and decoder"],
)
def test_a_next_token_target_is_the_next_token(compared, words):
    def loss(net, *_):
        logits, target = compared(net, torch.randint(50, (16, 12)))
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    found = train(loss, net=Next())[0].findings
    assert [(finding.kind, words in finding.message) for finding in found] == ([("bad_targets", True)] if words else [])


def test_a_failure_ends_the_watching_and_not_the_job(monkeypatch):
    monkeypatch.setattr(observer, "read_term", lambda *_: 1 / 0)
    with pytest.warns(GeometryWarning, match="no longer watched: ZeroDivisionError"):
        tracker, watched = train(classify)
    torch.testing.assert_close(watched.state_dict(), train(classify, watched=False)[1].state_dict(), atol=0, rtol=0)
    assert "could not be watched" in tracker._record().checks["stale_gradients"]


def test_the_facts_are_printed_stored_and_resumed(caplog):
    def fit(epochs, resume=None):
        model = m.Plain()
        model.net.fc1.requires_grad_(False)
        trainer = m.make_trainer(callback := GeometryMonitor(dirpath="run"), max_epochs=epochs, limit_train_batches=3)
        trainer.fit(model, m.loader(), ckpt_path=resume)
        trainer.save_checkpoint("last.ckpt")
        return callback, model

    caplog.set_level(logging.INFO)
    callback, model = fit(8)
    frozen, trained = (sum(w.numel() for w in model.parameters() if w.requires_grad == each) for each in (False, True))
    (text,) = (message for message in caplog.messages if message.startswith("The first 20 steps"))
    assert (
        f"{trained:,} trained by SGD" in text
        and f"{frozen:,} frozen" in text
        and "24 planned; an epoch reads 75%" in text
    )
    assert "on 3 of 3 classes" in text and "on 3 of 3 classes" in Path("run/report.html").read_text()
    assert repr(load_run("run").steps.blocks) == repr(record(callback).blocks)
    assert record(fit(9, "last.ckpt")[0]).step == 27


@pytest.mark.parametrize(
    ("rate", "words"), [(0.1, "The model learned: its accuracy"), (0, "The model is no better than before")]
)
def test_the_summarys_first_line_says_whether_the_model_learned(rate, words, caplog):
    class Model(m.Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), rate)

    caplog.set_level(logging.INFO)
    m.make_trainer(m.monitor()).fit(
        Model(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))), m.loader(m.blobs())
    )
    assert caplog.messages[-2].startswith(words) and caplog.messages[-1].startswith("Overview")


def test_a_last_batch_that_is_not_full_counts_as_what_it_holds():
    m.make_trainer(callback := m.monitor(), max_epochs=1).fit(m.Plain(), m.loader(m.vectors(50), 12))
    assert record(callback).epoch_fraction == 1


def test_fail_on_raises_after_the_files_are_written():
    trainer = m.make_trainer(GeometryMonitor(fail_on="all", dirpath="run"))
    with pytest.raises(FindingError, match="wrong_loss_input"):
        trainer.fit(m.Plain(m.mlp().append(nn.Softmax(1))), m.loader())
    assert load_run("run").status == "ended with FindingError" and "wrong_loss" in Path("run/report.html").read_text()
    with pytest.raises(FindingError, match="stale_gradients"):
        train(classify, clears=False, fail_on=["stale_gradients"])
    m.make_trainer(m.monitor(fail_on="all", ignore=["wrong_loss_input"])).fit(
        m.Plain(m.mlp().append(nn.Softmax(1))), m.loader()
    )


def test_so_does_a_fit_that_could_not_be_checked():
    callback = GeometryMonitor(fail_on="all", forward_fn=lambda module, batch: 1 / 0)
    with pytest.warns(GeometryWarning, match="Measuring failed"), pytest.raises(FindingError, match="not be checked"):
        m.make_trainer(callback).fit(m.Plain(), m.loader())


def test_no_check_of_the_layers_has_passed_once_measurements_have_stopped():
    callback = m.monitor(strict=False, forward_fn=lambda net, batch: net(batch[0]) if net.global_step < 8 else 1 / 0)
    with pytest.warns(GeometryWarning, match="Measuring failed"):
        m.make_trainer(callback, max_epochs=3).fit(m.Plain(), m.loader())
    checks = callback._record().checks
    assert "measurements after step 4" in checks["dead_units"] and checks["stale_gradients"] == ""
