"""What a number means follows from what the step is seen to do, and not from names or shapes. No Trainer is needed."""

import copy
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from lightning_geom import BoundaryScan, GeometryWarning, Tracker, functional, measure
from tests import models as m
from tests.models import loader, make_trainer, monitor, spy, steps, vectors
from tests.reference import assert_same_scalars


def module(loss, **parts):
    """A LightningModule with these submodules, whose steps compute `loss(self, batch)`."""
    found = type("Model", (m.NoForward,), {"loss": loss})(nn.Identity())
    for name, part in parts.items():
        setattr(found, name, part)
    return found


def small(inputs=8, outputs=3, hidden=12):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def _under_no_grad(net, x):
    with torch.no_grad():
        return net(x)


WITHOUT_GRADIENT = {
    "no_grad": _under_no_grad,
    "decorator": torch.no_grad()(lambda net, x: net(x)),
    "detach": lambda net, x: net(x).detach().softmax(1),
    "inference mode": lambda net, x: torch.inference_mode()(net)(x).clone(),
}


@pytest.mark.parametrize("way", WITHOUT_GRADIENT)
def test_a_network_that_no_gradient_reaches_is_a_teacher_whatever_its_name(way):
    def loss(self, batch):
        target = WITHOUT_GRADIENT[way](self.first, batch[0])
        return F.mse_loss(self.teacher(batch[0]), target)

    assert list(measure(module(loss, first=small(hidden=20), teacher=small()), vectors()).scalars) == [
        "input",
        "teacher.1",
    ]


def test_a_trained_tower_is_measured_and_expected_to_learn_whatever_its_name():
    def loss(self, batch):
        return F.mse_loss(self.source(batch[0]), self.target_net(batch[0].flip(1)))

    tracker = Tracker(module(loss, source=small(), target_net=small()), vectors())
    assert {"source.1", "target_net.1"} <= set(tracker.measure().scalars)
    assert tracker.measure().still == ["source.0", "source.2", "target_net.0", "target_net.2"]


def test_a_backbone_that_is_detached_from_its_head_is_still_expected_to_learn():
    def loss(self, batch):
        return F.cross_entropy(self.head(self.body(batch[0]).detach()), batch[1])

    snapshot = Tracker(module(loss, body=small(outputs=5), head=nn.Linear(5, 3)), vectors()).measure()
    assert snapshot.still == ["body.0", "body.2", "head"]


def test_the_trained_network_is_measured_where_validation_runs_an_average_of_it():
    class Averaged(m.NoForward):
        def __init__(self):
            super().__init__(small())
            self.slow = copy.deepcopy(self.net)

        def validation_step(self, batch, index):
            return F.cross_entropy(self.slow(batch[0]), batch[1])

    assert list(measure(Averaged(), vectors()).scalars) == ["input", "net.1"]


X = vectors()[0]
Y = X[:, :3] * 2 + X[:, 3:6]
TARGETS = {
    "another name": ({"past": X, "future": Y}, lambda net, b: F.l1_loss(net(b["past"]), b["future"])),
    "a horizon": ((X, Y[..., None]), lambda net, b: F.mse_loss(net(b[0])[..., None], b[1])),
    "with a weight": ((X, (Y, torch.rand(48, 3))), lambda net, b: (b[1][1] * (net(b[0]) - b[1][0]) ** 2).mean()),
    "before the input": ((Y, X), lambda net, b: F.huber_loss(net(b[1]), b[0])),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_target_is_what_the_loss_compares_the_output_with(name):
    batch, loss = TARGETS[name]
    found = measure(module(lambda self, batch: loss(self.body, batch), body=small()), batch).scalars["input"]
    assert found["knn_r2"] == pytest.approx(float(functional.knn_r2(X, Y)))


def test_classes_of_another_name_are_found_and_several_are_pointed_out():
    x, y = vectors()
    batch = {"x": x, "pose": y, "age": (y + 1) % 2}
    one = module(lambda self, b: F.cross_entropy(self.body(b["x"]), b["pose"]), body=small())
    assert measure(one, batch).scalars["input"]["knn_accuracy"] == pytest.approx(float(functional.knn_accuracy(x, y)))

    def both(self, batch):
        scores = self.body(batch["x"])
        return sum(F.cross_entropy(scores, batch[name], reduction="none") for name in ("pose", "age")).mean()

    tracker = Tracker(module(both, body=small()), batch)
    assert "knn_accuracy" not in tracker.measure().scalars["input"]
    assert "the loss takes batch['pose'] and batch['age']" in str(tracker)


def test_floats_of_0_and_1_are_two_classes_and_keep_their_r2():
    side = (X[:, :1] > 1).float()
    model = module(lambda self, b: F.binary_cross_entropy_with_logits(self.body(b[0]), b[1]), body=small(outputs=1))
    found = measure(model, (X, side)).scalars["input"]
    assert found["knn_accuracy"] == pytest.approx(float(functional.knn_accuracy(X, side[:, 0].long())))
    assert found["knn_r2"] == pytest.approx(float(functional.knn_r2(X, side)))


@pytest.mark.parametrize("names", [("encoder", "decoder"), ("down", "up")])
def test_the_features_follow_from_the_loss_and_not_from_names(names):
    def features(loss, outputs):
        parts = nn.Sequential(small(8, 4, 20), nn.Tanh()), small(4, outputs, 20)
        model = module(
            lambda self, batch: loss(getattr(self, names[1])(getattr(self, names[0])(batch[0])), batch),
            **dict(zip(names, parts, strict=True)),
        )
        return measure(model, vectors()).features_layer

    assert features(lambda output, batch: F.mse_loss(output, batch[0]), 8) == f"{names[0]}.1"
    assert features(lambda output, batch: F.cross_entropy(output, batch[1]), 3) == f"{names[1]}.1"


class Patches(nn.Module):
    """Its 16 tokens are the image's patches, or learned latents that attend to them."""

    def __init__(self, has_latents):
        super().__init__()
        self.stem, self.stem_act = nn.Conv2d(3, 6, 1 if has_latents else 2, 1 if has_latents else 2), nn.Tanh()
        self.latents = nn.Parameter(torch.randn(16, 6)) if has_latents else None
        self.attention, self.act, self.head = nn.MultiheadAttention(6, 2, batch_first=True), nn.Tanh(), nn.Linear(6, 3)

    def forward(self, x):
        pixels = self.stem_act(self.stem(x)).flatten(2).transpose(1, 2)
        queries = pixels if self.latents is None else self.latents.expand(len(x), -1, -1)
        return self.head(self.act(queries + self.attention(queries, pixels, pixels)[0]).mean(1))


@pytest.mark.parametrize("has_latents", [False, True])
def test_tokens_are_patches_only_if_they_move_with_their_part_of_the_image(has_latents):
    snapshot = measure(Patches(has_latents), torch.randn(24, 3, 8, 8), points="tokens", probe_size=100)
    assert "stem_act" in snapshot.scalars and ("act" in snapshot.scalars) != has_latents


class MeanOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.net = nn.Embedding(50, 8), small(outputs=8)

    def forward(self, ids):
        mask = (ids != 0)[..., None]
        return (self.net(self.embed(ids)) * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize("wrap", [lambda ids: ids, lambda ids: loader((ids,)), lambda ids: iter(ids.split(12))])
def test_padding_is_found_when_only_late_texts_have_any(wrap):
    model, ids = MeanOfWords(), torch.randint(1, 50, (48, 20))
    ids[30::4, 5:] = 0
    told = measure(model, ids, mask_fn=lambda batch: batch != 0)
    assert_same_scalars(measure(model, wrap(ids)), told)


@dataclass
class Window:
    top: int


class Tiles(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X[getattr(index, "top", index)] + torch.rand(8) / 100


@pytest.mark.parametrize("index", [Window, int])
def test_a_sampler_may_give_any_index_and_more_than_the_data_sets_length(index):
    net = small()
    first, second = (measure(net, DataLoader(Tiles(), 12, sampler=list(map(index, range(48))))) for _ in range(2))
    assert first.samples == 48
    assert_same_scalars(first, second, 0)


def test_a_slice_of_its_input_that_a_module_hands_on_is_not_taken_for_its_output():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 5)

        def forward(self, x):
            return x, x[:, :3], self.linear(x)

    net = nn.ModuleDict({"block": Block()})
    rows = Tracker(net, X, layers="block", forward_fn=lambda net, x: net["block"](x)).capture()["block"]
    torch.testing.assert_close(rows, net["block"].linear(X).detach())


def test_jagged_layers_are_left_out_with_a_message():
    class Jagged(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), small()

        def forward(self, x):
            return self.net(self.words(x).mean(1))

    def collate(lengths):
        return torch.nested.nested_tensor([torch.randn(length, 4) for length in lengths], layout=torch.jagged)

    with pytest.warns(GeometryWarning, match="nested tensors.*forward_fn"):
        snapshot = measure(Jagged(), DataLoader([2 + k % 5 for k in range(30)], 10, collate_fn=collate))
    assert list(snapshot.scalars) == ["input", "net.1"] and snapshot.samples == 30


class Detector(nn.Module):
    """It pads a list of images to the largest, as torchvision's detectors do."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.ReLU())

    def forward(self, images, targets=None):
        width = max(image.shape[-1] for image in images)
        return self.backbone(torch.stack([F.pad(image, (0, width - image.shape[-1])) for image in images]))


@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.parametrize("widths", [[6] * 12, [6] * 11 + [9], list(range(5, 17))])
def test_a_batch_that_is_a_list_of_images(widths, as_loader):
    model, items = Detector(), [(torch.rand(3, 6, width), {"boxes": torch.rand(2, 4)}) for width in widths]
    batch = tuple(zip(*items, strict=True))
    data = DataLoader(items, 4, collate_fn=lambda some: tuple(zip(*some, strict=True))) if as_loader else batch
    alone = [model.backbone(image).detach() for image in batch[0]]
    expected = [maps.flatten() if len(set(widths)) == 1 else maps.mean((1, 2)) for maps in alone]
    rows = Tracker(model, data, forward_fn=lambda net, batch: net(batch[0])).capture()["backbone.1"]
    torch.testing.assert_close(rows, torch.stack(expected))


def test_a_step_that_tokenises_its_texts():
    def ids_of(texts):
        return torch.tensor([[ord(letter) % 49 + 1 for letter in text] for text in texts])

    texts = [f"text {7919 * k:06d}" for k in range(48)]
    model = module(lambda self, b: F.cross_entropy(self.words(ids_of(b[0])), b[1]), words=MeanOfWords())
    rows = Tracker(model, loader(list(zip(texts, vectors()[1], strict=True)))).capture()["words.net.1"]
    torch.testing.assert_close(rows, model.words.net[:2](model.words.embed(ids_of(texts))).mean(1).detach())


@pytest.mark.slow
def test_a_plan_that_failed_is_not_tried_at_every_epoch():
    def trial_passes(epochs):
        passes = []

        record = spy(lambda value: passes.append(value))

        def loss(self, _):
            record(not self.training)
            return self.body(torch.ones(5, 8)).square().mean()

        with pytest.warns(GeometryWarning, match="Could not run"):
            make_trainer(monitor(strict=False), max_epochs=epochs).fit(
                module(loss, body=small()), loader(batch_size=48)
            )
        return sum(passes)

    each = trial_passes(1) // 2
    assert each > 0 and [trial_passes(epochs) for epochs in (2, 6, 12)] == [3 * each, 3 * each, 4 * each]


def test_a_scan_keeps_its_plan_and_reads_the_labels_anew():
    model, sizes, (x, y) = m.Plain(), [], vectors()
    model.net.register_forward_pre_hook(m.spy(lambda net, args: sizes.append((model.current_epoch, len(args[0])))))
    model.on_train_epoch_start = lambda: y.copy_((vectors()[1] + model.current_epoch) % 3)
    scan = BoundaryScan(every_n_epochs=1, strict=True, report=False)
    make_trainer(scan, max_epochs=3).fit(model, loader((x, y)))
    assert {epoch for epoch, size in sizes if size < 12} == {0}
    index, label = (scan.dirpath / "boundary_points.csv").read_text().splitlines()[1].split(",")[:2]
    assert int(label) == y[int(index)] != vectors()[1][int(index)]


def test_nothing_changes_a_snapshot_that_a_user_holds():
    first = Tracker(m.mlp(), vectors())
    first.measure()
    tracker = Tracker(m.mlp(), vectors())
    tracker.load_state_dict(first.state_dict())
    held = [tracker.history[0], tracker.measure()]
    before = [{name: repr(value) for name, value in vars(snapshot).items()} for snapshot in held]
    tracker.measure()
    assert [{name: repr(value) for name, value in vars(snapshot).items()} for snapshot in held] == before
    assert steps(tracker) == [0, 1, 2] and [bool(snapshot.maps) for snapshot in tracker.history] == [True, False, True]


@pytest.mark.parametrize("shape", [(2,), (3, 4, 4)])
def test_class_labels_are_not_taken_for_lengths(shape):
    x, labels = torch.randn(48, *shape), torch.full((48,), shape[0])
    labels[3::10] -= 1  # As lengths, they would mark one position of one trial sample.
    net = nn.Sequential(nn.Flatten(), small(x[0].numel()))
    rows = Tracker(nn.Sequential(nn.Conv2d(3, 3, 1), net) if len(shape) > 1 else net, (x, labels)).capture()
    torch.testing.assert_close(rows["input"], x.flatten(1))


def test_a_scan_follows_a_data_set_that_grows():
    model, items = m.Plain(), list(zip(*vectors(), strict=True))
    pool = items[::2]
    model.on_train_epoch_end = lambda: pool.extend(items[1::2]) if model.current_epoch == 0 else None
    make_trainer(scan := BoundaryScan(strict=True, report=False)).fit(model, loader(pool))
    assert len((scan.dirpath / "boundary_points.csv").read_text().splitlines()) == 1 + 48


def test_a_copy_of_a_tracker_goes_on_with_its_own_model():
    net = m.settled(m.mlp())
    tracker = Tracker(net, vectors())
    tracker.measure()
    net.fc2.weight.data.neg_()
    other = copy.deepcopy(tracker)
    assert_same_scalars(other.measure(), tracker.measure(), 1e-6)
    assert other.history[-1].scalars["relu2"]["cka_to_start"] < 0.99


def test_an_autoencoders_code_is_found_by_its_loss_and_not_by_names():
    down = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3), nn.Tanh())
    model = module(lambda self, batch: F.mse_loss(self.up(self.down(batch[0])), batch[0]), down=down, up=small(3, 8))
    assert measure(model, vectors()).features_layer == "down.3"


def test_a_token_that_ends_one_text_several_times_is_not_called_padding():
    ids = torch.arange(48 * 12).view(48, 12) * 5 % 7 + 1
    ids[30, -4:] = 8
    ids[6, 5] = 8  # This text is in the first batch, and in no trial.
    tracker = Tracker(nn.Sequential(nn.Embedding(9, 8), small()), loader((ids,)))
    assert tracker.measure().samples == 48  # A warning would be an error here.


def test_the_trials_leave_no_grad_as_it_is_for_other_threads():
    original, seen = torch.no_grad.__enter__, []
    look = spy(lambda: seen.append(torch.no_grad.__enter__ is original))

    def in_another_thread(*_):
        (thread := threading.Thread(target=look)).start()
        thread.join()

    (net := m.mlp()).register_forward_pre_hook(in_another_thread)
    measure(net, vectors())
    assert len(seen) > 3 and all(seen)
