"""For the warnings of `docs/warnings.md`, the smallest jobs that give them.

A job's `run(block)` executes a block of the page, or None for the job as it is, and returns whether it got its numbers.
"""

import itertools
import math
import multiprocessing
import threading
import uuid
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_geom import BoundaryScan, GeometryMonitor, GeometryWarning, Tracker, audit, reporting
from tests import models as m

FAULTS = {}
FEW = {"metrics": ["participation_ratio"], "report": False}


def fault(words):
    """Register a function that makes a job, under words of the heading of its warning."""
    return lambda make: FAULTS.setdefault(words, make)


class Net(nn.Module):
    def __init__(self, encoder=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 3)
        self.encoder = encoder or nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def forward(self, ids):
        return self.classify(self.embedding(ids))

    def classify(self, embedded):
        return self.head(self.encoder(embedded)[:, 0])


class Model(m.Plain):
    def __init__(self, net=None):
        super().__init__(net or Net())


def with_loss(loss, net=None, kind=m.NoForward):
    """A module whose steps compute `loss(module, batch)`."""
    return type("Model", (kind,), {"loss": loss})(net or Net())


def texts(count=24, padded=False, seed=0):
    ids = torch.randint(1, 12, (count, 7), generator=torch.Generator().manual_seed(seed))
    is_real = torch.arange(7) < 3 + torch.arange(count)[:, None] % 5
    return TensorDataset(ids * is_real if padded else ids, torch.arange(count) % 3)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


@dataclass(kw_only=True)
class Job:
    model: Any = field(default_factory=Model)
    train_set: Any = field(default_factory=texts)
    val_set: Any = field(default_factory=partial(texts, seed=1))
    # The block's monitor has these too unless it names them, so that a new monitor is not a fix by itself.
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)

    def execute(self, code):
        names = {"torch": torch, "F": F, "transforms": transforms, "uuid": uuid, "warnings": warnings}
        names |= {"DataLoader": DataLoader, "Subset": Subset}
        names |= {"GeometryWarning": GeometryWarning, "Tracker": Tracker, "audit": audit, "reporting": reporting}
        names |= {"model": self.model, "Model": type(self.model), "train_set": self.train_set, "val_set": self.val_set}
        names["GeometryMonitor"] = partial(GeometryMonitor, **FEW | self.options)
        names["BoundaryScan"] = partial(BoundaryScan, report=False)
        exec(code, names := names | self.variables)
        return names


@dataclass(kw_only=True)
class Fit(Job):
    """A fit with the `model`, the `monitor` and the `ckpt_path` that the block leaves."""

    collate_fn: Any = None
    callbacks: tuple = ()
    trainer: dict = field(default_factory=dict)

    def fit(self, callback, names):
        trainer = m.make_trainer(callback, *self.callbacks, **{"max_epochs": 1} | self.trainer)
        loader = DataLoader(self.train_set, 12, collate_fn=self.collate_fn)
        trainer.fit(names["model"], loader, ckpt_path=names.get("ckpt_path"))
        return trainer.global_step

    def run(self, block):
        names = self.execute(block or "")
        monitor = names.get("monitor") or names["GeometryMonitor"]()
        steps = self.fit(monitor, names)
        if not monitor.history or not 0 < monitor.history[-1].step == steps:
            return False
        last = monitor.history[-1]
        return any(map(math.isfinite, last.scalars[last.features_layer].values()))


class Scan(Fit):
    def run(self, block):
        names = self.execute(block or "")
        scan = names.get("scan") or names["BoundaryScan"]()
        self.fit(scan, names)
        return scan.result is not None and len(scan.result.samples["index"]) == len(self.train_set)


@dataclass(kw_only=True)
class Script(Job):
    """The block takes the place of `code`, and must give a new `result`."""

    code: str = "result = audit(model.net, train_set)"

    def run(self, block):
        result = self.execute(block or self.code).get("result")
        return result is not self.variables.get("result") and len(result.samples["index"]) > 0


class Report(Script):
    def run(self, block):
        self.execute(block or self.code)
        return Path("report.html").exists()


class Saving(Job):
    def run(self, block):
        names = self.execute(block)
        restored = Tracker(self.model.net, self.val_set)
        restored.load_state_dict(names["state"])
        return len(restored.history) > 0


# The warnings that no job here gives, each with the reason and the healthy job that runs its block.
NOT_PROVOKED = {
    "A state from an earlier version": ("one rank alone converts the state when it saves", Saving),
    "Epochs may end at different steps": ("it takes two ranks with loaders of different lengths", Scan),
    "An exact search of": ("it takes over 400,000 samples, and searching half of them takes over a minute", Script),
}


# A measurement failed


def loss_of_training_alone(module, batch):
    assert module.training, "the teacher is loaded only in training"
    return F.cross_entropy(module.net(batch[0]), batch[1])


@fault("Measuring failed")
def step_that_needs_training():
    return Fit(model=with_loss(loss_of_training_alone))


@fault("Scanning failed")
def scanned_step_that_needs_training():
    return Scan(model=with_loss(loss_of_training_alone))


def heavy():
    """16 MiB of weights."""
    model = Model()
    model.table = nn.Parameter(torch.zeros(2**22), requires_grad=False)
    return model


@fault("random baseline failed")
def no_room_for_other_weights():
    return Fit(model=heavy(), options={"random_baseline": True, "max_memory_gib": 0.01})


class Largest(torchmetrics.MaxMetric):
    def update(self, features):
        super().update(features.max())


@fault("ran out of memory")
def room_for_512_rows_until_memory_is_freed():
    errors = [torch.OutOfMemoryError("CUDA out of memory")]

    class Hungry(Largest):
        def update(self, features):
            if len(features) > 512 and errors:
                raise errors.pop()
            super().update(features)

    return Fit(options={"metrics": Hungry(), "probe": DataLoader(texts(600), 200)})


@fault("Measurements are skipped")
def stream_and_room_for_one_copy():
    return Fit(model=heavy(), train_set=Stream(texts(36)), options={"every_n_steps": 1, "max_memory_gib": 0.1})


@fault("is left out: it needs")
def regression_quantity_of_classes():
    return Fit(options={"metrics": [*FEW["metrics"], "knn_r2"]})


@fault("Unknown quantity in `log`")
def misspelt_quantity():
    return Fit(options={"metrics": [*FEW["metrics"], Largest()], "log": ["largets"]})


@fault("Some checks of the model")
def loss_that_rejects_large_logits():
    def loss(module, batch):
        logits = module.net(batch[0])
        module.histogram = (logits.detach().flatten() + 5).long().bincount()  # It takes nothing below 0.
        return F.cross_entropy(logits, batch[1])

    return Fit(model=with_loss(loss))


class Packed(torch.Tensor):
    """Like a quantised weight, it has only some of a tensor's operations."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("flatten", "reshape", "view"):
            raise NotImplementedError(f"a packed weight has no {function.__name__}")
        if function is F.linear:
            return function(*(arg.as_subclass(torch.Tensor) for arg in args))
        return super().__torch_function__(function, types, args, kwargs)


@fault("The check for")
@fault("The norms of the weights")
def weights_of_a_tensor_subclass():
    model = Model()
    model.net.head.weight = nn.Parameter(model.net.head.weight.detach().as_subclass(Packed))
    return Fit(model=model)


@fault("is still 0 after an epoch")
def unwrapped_optimiser():
    class Raw(Model):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.loss(batch).backward()
            self.trainer.optimizers[0].step()

    return Fit(model=Raw())


# The network


def learning_at(rate):
    class Hasty(Model):
        def __init__(self):
            super().__init__(Net(nn.Sequential(nn.Linear(8, 2), nn.ReLU(), nn.Linear(2, 8))))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), rate)

    return Hasty()


@fault("NaN or infinite activations")
def rate_that_overflows():
    return Fit(model=learning_at(1e30))


@fault("Dead layer")
def rate_that_kills_the_units():
    return Fit(model=learning_at(10), trainer={"max_epochs": 5})


@fault("so the model is run as")
def forward_in_place_of_the_step():
    return Fit(model=with_loss(loss_of_training_alone, kind=m.Plain))


def loss_without_the_encoder(module, batch):
    return F.cross_entropy(module.net.head(module.net.embedding(batch[0])[:, 0]), batch[1])


@fault("did not run in")
def named_layer_that_the_step_skips():
    return Fit(model=with_loss(loss_without_the_encoder), options={"layers": ["net.encoder", "net.head"]})


@fault("which are left out")
def most_weights_that_the_step_skips():
    encoder = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
    return Fit(model=with_loss(loss_without_the_encoder, Net(encoder)))


class Experts(nn.ModuleList):
    def forward(self, x):
        routes, out = (x[:, 0, 0] > 0).long(), torch.zeros_like(x)
        for number, expert in enumerate(self):
            out[routes == number] = expert(x[routes == number])
        return out


@fault("cannot be measured: ")
def routed_experts():
    return Fit(model=Model(Net(Experts(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))))


class Jagged(nn.Sequential):
    def forward(self, x):
        nested = torch.nested.as_nested_tensor(list(x), layout=torch.jagged)
        return torch.stack(super().forward(nested).unbind())


@fault("give nested tensors")
def nested_tensors_inside_the_encoder():
    return Fit(model=Model(Net(Jagged(nn.Linear(8, 8), nn.ReLU()))))


@fault("have other tokens than")
def tokens_of_two_towers():
    def loss(module, batch):
        return F.cross_entropy(module.net(batch[0]) + module.other(batch[2]), batch[1])

    model = with_loss(loss)
    model.other = Net()
    data = TensorDataset(*texts().tensors, texts(seed=2).tensors[0][:, :5])
    return Fit(model=model, train_set=data, options={"points": "tokens", "label_fn": lambda batch: batch[1]})


@fault("`pairs` are left out")
def two_views_in_one_call():
    def loss(module, batch):
        return F.mse_loss(*module.net(torch.cat([batch[0], batch[0].flip(1)])).chunk(2))

    return Fit(model=with_loss(loss), options={"pairs": ("net.encoder", "net.encoder-2")})


def changing_embeddings(change):
    def loss(module, batch):
        return F.cross_entropy(module.net.classify(change(module.net.embedding(batch[0]))), batch[1])

    return with_loss(loss)


@fault("same batch gives other rows")
def counter_out_of_reach():
    count_call = m.spy(itertools.count(1).__next__)
    return Fit(model=changing_embeddings(lambda embedded: embedded + count_call() / 100))


class Simulator:
    def __init__(self):
        self.lock, self.steps = threading.Lock(), 0


@fault("which cannot be restored")
def simulator_with_a_lock():
    def loss(module, batch):
        module.simulator.steps += 1
        return F.cross_entropy(module.net(batch[0]), batch[1])

    model = with_loss(loss)
    model.simulator = Simulator()
    return Fit(model=model)


@fault("draws random numbers")
def noise_in_the_step():
    return Fit(model=changing_embeddings(lambda embedded: embedded + torch.randn_like(embedded)))


@fault("other samples of its batch")
def mixing_in_the_step():
    return Fit(model=changing_embeddings(lambda embedded: embedded + embedded.roll(1, 0)))


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@fault("images of a batch differ in size")
def stream_of_image_lists():
    def collate(samples):
        return [image for image, _ in samples], torch.tensor([label for _, label in samples])

    def loss(module, batch):
        side = max(image.shape[-1] for image in batch[0])
        padded = [F.pad(image, (0, side - image.shape[-1]) * 2) for image in batch[0]]
        return F.cross_entropy(module.net(torch.stack(padded)), batch[1])

    images = Subset([(torch.randn(3, 6 + k % 5, 6 + k % 5), k % 3) for k in range(24)], range(24))
    given = {"train_set": Stream(images), "val_set": images, "collate_fn": collate}
    return Fit(model=with_loss(loss, convnet()), **given, variables={"collate_fn": collate})


# Padding and pooling


@fault("looks like padding")
def unmarked_padding():
    return Fit(train_set=texts(padded=True))


@fault("may have other padding")
def decoder_with_its_own_padding():
    def loss(module, batch):
        target, source = module.embedding(batch[0]), module.embedding(batch[2])
        masks = {"src_key_padding_mask": batch[2] == 0, "memory_key_padding_mask": batch[2] == 0}
        out = module.net(source, target, tgt_mask=module.net.generate_square_subsequent_mask(7), **masks)
        return F.cross_entropy(out[:, 0], batch[1])

    model = with_loss(loss, nn.Transformer(8, 2, 1, 1, 8, 0, batch_first=True))
    model.embedding = nn.Embedding(12, 8)
    ids, labels = texts(padded=True).tensors
    return Fit(
        model=model, train_set=TensorDataset(ids, labels, ids.flip(0)), options={"layers": "net.decoder.layers.0"}
    )


class Causal(nn.Tanh):
    def forward(self, x):
        return super().forward(x.cumsum(1))


@fault("depends on its padding")
def mask_for_the_other_side():
    options = {"mask_fn": lambda batch: batch[0].flip(1) != 0}
    return Fit(model=Model(Net(Causal())), train_set=texts(padded=True), options=options)


@fault("`mask_fn` is not used")
def mask_of_another_length():
    return Fit(train_set=texts(padded=True), options={"mask_fn": lambda batch: batch[0][:, 1:] != 0})


@fault("are maps, with no")
def first_token_of_a_convolution():
    data = TensorDataset(torch.randn(24, 3, 6, 6), torch.arange(24) % 3)
    return Fit(model=Model(convnet()), train_set=data, options={"pooling": "first_token"})


# Labels


def two_tasks():
    def loss(module, batch):
        return -module.net(batch[0]).log_softmax(1).gather(1, torch.stack(batch[1:], 1)).mean()

    return {"model": with_loss(loss), "train_set": TensorDataset(*texts().tensors, torch.arange(24) // 8)}


@fault("could each be the class labels")
def two_columns_of_labels():
    return Fit(**two_tasks())


@fault("Found no class labels")
def scan_of_two_columns_of_labels():
    return Scan(**two_tasks())


@fault("looks like a number to predict")
def many_classes_that_the_loss_does_not_show():
    model = with_loss(lambda module, batch: module.net(batch[0]).square().mean())
    return Fit(model=model, train_set=TensorDataset(texts(72).tensors[0], 25 + torch.arange(72) % 60 * 3))


@fault("holds one class")
def sorted_stream():
    return Fit(train_set=Stream(sorted(texts(36), key=lambda sample: sample[1])), options={"probe_size": 12})


@fault("is given the labels")
def conditional_model():
    class Conditional(Model):
        def forward(self, ids, labels):
            return self.net.classify(self.net.embedding(ids) + self.condition(labels)[:, None])

        def loss(self, batch):
            return F.cross_entropy(self(*batch), batch[1])

    model = Conditional()
    model.condition = nn.Embedding(3, 8)
    return Fit(model=model)


@fault("fit no layer")
def next_tokens_that_are_one_short():
    def loss(module, batch):
        return F.cross_entropy(module.net(batch[0])[:, :-1].mT, batch[1])

    net, ids = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 12)), texts().tensors[0]
    options = {"points": "tokens", "label_fn": lambda batch: batch[1]}
    return Fit(model=with_loss(loss, net), train_set=TensorDataset(ids, ids[:, 1:]), options=options)


# Resuming


def resuming(**changed):
    earlier = {"probe": texts(seed=1), "pooling": "mean"}
    trainer = m.make_trainer(GeometryMonitor(**FEW, **earlier), max_epochs=1)
    trainer.fit(Model(), DataLoader(texts(), 12))
    trainer.save_checkpoint("last.ckpt")
    return Fit(options=earlier | changed, trainer={"max_epochs": 2}, variables={"ckpt_path": "last.ckpt"})


@fault("The probe differs")
def resumed_with_other_data():
    return resuming(probe="train")


@fault("continues with other options")
def resumed_with_other_pooling():
    return resuming(pooling="first_token")


@fault("could encrypt the reference")
def batches_of_indices():
    def loss(module, batch):
        return F.cross_entropy(module.net(module.features[batch[0]]), batch[1])

    model, (features, labels) = with_loss(loss, m.mlp()), m.vectors(24)
    model.register_buffer("features", features)
    return Fit(model=model, train_set=TensorDataset(torch.arange(24), labels), options={"metrics": "default"})


@fault("Reading the state in the checkpoint")
def state_of_a_newer_version():
    job, checkpoint = resuming(), torch.load("last.ckpt")
    checkpoint["callbacks"]["GeometryMonitor"]["version"] += 1
    torch.save(checkpoint, "last.ckpt")
    return job


# Files and loggers


@fault("Writing to")
def file_in_place_of_the_folder():
    Path("geometry").touch()
    return Fit()


@fault("Another job is writing")
def folder_of_a_running_process():
    def other_job():
        tracker = Tracker(Net(), texts(), dirpath="geometry", **FEW)
        tracker.measure()
        has_measured.set()
        may_end.wait(60)

    context = multiprocessing.get_context("fork")
    has_measured, may_end = context.Event(), context.Event()
    (process := context.Process(target=other_job, daemon=True)).start()
    assert has_measured.wait(60)
    return Fit(callbacks=(LambdaCallback(on_train_end=lambda *_: (may_end.set(), process.join(60))),))


@fault("Another run took")
def folder_that_a_tracker_takes():
    other = Tracker(Net(), texts(), dirpath="geometry", **FEW)
    return Fit(callbacks=(LambdaCallback(on_train_batch_end=lambda *_: other.history or other.measure()),))


@fault("Logging to")
def logger_with_a_limit_of_keys():
    class Limited(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if len(metrics) > 20:
                raise ValueError("too many keys")
            super().log_metrics(metrics, step)

    return Fit(options={"metrics": "default"}, trainer={"logger": Limited("logs")})


@fault("The run in")
def damaged_run():
    for name in "ab":
        Tracker(Net(), texts(), dirpath=f"outputs/{name}", **FEW).measure()
    Path("outputs/b/run.json").write_text("{")
    return Report(code='reporting.write_report("outputs/a", "outputs/b", path="report.html")')


# The audit


@fault("could not be judged")
def memorised_labels():
    x = torch.randn(150, 20)
    y = (x[:, 0] * x[:, 1] * x[:, 2] > 0).long()
    model = Model(nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 2)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(80):
        if step == 3:
            torch.save({"state_dict": model.state_dict()}, "early.ckpt")
        optimizer.zero_grad()
        model.loss((x, y)).backward()
        optimizer.step()
    return Script(model=model, train_set=TensorDataset(x, y))


def pictures(folder, *steps):
    """Pictures that differ only in their left margin."""
    for number, margin in enumerate(torch.randint(255, (6, 8, 8, 3), dtype=torch.uint8)):
        picture = Image.new("RGB", (32, 8), "white")
        picture.paste(Image.fromarray(margin.numpy()))
        Path(folder, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture.save(Path(folder, "ab"[number % 2], f"{number}.png"))
    return ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor()]))


@fault("gets the same input")
def crop_that_removes_the_difference():
    return Script(model=Model(convnet()), train_set=pictures("train", transforms.CenterCrop(8)))


def two_splits(training_step):
    sets = {"train_set": pictures("train", training_step), "val_set": pictures("val")}
    code = 'result = audit(model.net, {"train": train_set, "validation": val_set})'
    return Script(model=Model(convnet()), **sets, code=code)


@fault("are augmented at random")
def augmented_training_data():
    return two_splits(transforms.ColorJitter(0.5))


@fault("splits differ in shape")
def training_data_of_another_size():
    return two_splits(transforms.Resize((8, 12)))


@fault("Some samples of")
def sample_with_nan():
    model, data = Model(m.mlp()), TensorDataset(*m.vectors())
    data.tensors[0][30] = math.nan
    with pytest.warns(GeometryWarning):
        return Script(model=model, train_set=data, variables={"result": audit(model.net, data)})
