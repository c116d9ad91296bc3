"""Run by `test_distributed.py` as each of two processes. Each scenario's result is saved for it to check."""

import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import Metric, MetricCollection

from lightning_geom import BoundaryScan, FindingError, GeometryMonitor, GeometryWarning, Tracker, audit, metrics
from lightning_geom.measurement.layers.evaluation import Evaluation
from tests import models as m
from tests.test_batch_norm import stack
from tests.test_metrics import sample
from tests.test_stacks import deep
from tests.test_targets import Towers, two_views
from tests.test_tokens import Segmenter, Tagger, pictures, tagged
from tests.test_tracker import train_epoch

TRIAL = 3  # Every rank runs the trial batches, which have at most this many samples.
SIZE = 61  # Odd, sorted by class, and an odd number of batches.


class CpuFSDP(FSDPStrategy):
    """Lightning's strategy insists on a GPU only through `device_id`."""

    def _setup_model(self, model):
        policy = ModuleWrapPolicy({nn.Linear})
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=self.root_device, use_orig_params=True
        )


class Flaky(nn.Linear):
    """Once armed, fails in the probe on one rank, in the middle of a sharded unit."""

    failing_rank = None

    def forward(self, x):
        if not self.training and dist.is_initialized() and dist.get_rank() == Flaky.failing_rank:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x)


class Model(m.Plain):
    def __init__(self, failing_rank=None):
        torch.manual_seed(0)
        super().__init__()
        self.net.fc2, self.failing_rank = Flaky(40, 36), failing_rank

    def configure_model(self):
        if self.device_mesh is not None and self.device_mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.net.fc1, self.device_mesh["tensor_parallel"], ColwiseParallel())
        elif self.device_mesh is not None:
            for unit in (self.net.fc1, self.net.fc2, self.net):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        Flaky.failing_rank = self.failing_rank if self.current_epoch == 0 else None


class StepOnly(Model):
    forward = m.NoForward.forward


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp": CpuFSDP,
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}


def data():
    return m.loader(m.vectors(SIZE), 9)


def train(strategy, model, *callbacks, source=data, **options):
    seed_everything(3, verbose=False)
    trainer = m.make_trainer(*callbacks, strategy=strategy, devices=2, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, source())
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "world_size": trainer.world_size,
        "weights": [(t.to_local() if hasattr(t, "to_local") else t).flatten().tolist() for t in tensors],
        "generator": torch.get_rng_state().tolist(),
        "warnings": [str(warning.message) for warning in caught if warning.category is GeometryWarning],
        "keys": sorted(trainer.callback_metrics),
    }


def monitored(name, model, folder, source=data, strict=True):
    options = {"dirpath": folder, "strict": strict, "report": False}
    monitor, rows = GeometryMonitor(random_baseline=True, **options), []
    model.net.relu1.register_forward_hook(
        m.spy(lambda module, args, _: rows.append(0 if module.training else len(args[0])))
    )
    scans = [BoundaryScan(**options)] if source is data else []
    result = train(STRATEGIES[name](), model, monitor, *scans, source=source)
    return result | {
        "history": monitor.history,
        "baseline": monitor.baseline,
        "rows": sum(count for count in rows if count > TRIAL),
    }


class PartlyTrained(Model):
    def configure_optimizers(self):
        return torch.optim.SGD([p for name, p in self.named_parameters() if "fc1" not in name], 0.01)

    def val_dataloader(self):
        return m.loader((m.vectors(80)[0] + 3, m.vectors(80)[1]), 9)


def with_findings(strategy, folder):
    monitor = GeometryMonitor(dirpath=folder, strict=True, report=False)
    result = train(strategy, PartlyTrained(), monitor, source=lambda: m.loader(m.vectors(216), 9), max_epochs=1)
    return result | {"kinds": [(finding.kind, finding.layers[0]) for finding in monitor.findings]}


def stopped(strategy, folder):
    model, monitor = PartlyTrained(), GeometryMonitor(dirpath=folder, report=False, stop_on=["data_mismatch"])
    train(strategy, model, monitor, source=lambda: m.loader(m.vectors(216), 9), max_epochs=5)
    return model.global_step


class OneBadRank(Model):
    """Only the second rank has targets out of range."""

    def training_step(self, batch, _):
        target = (batch[1] == 0) * (1.0 + 254 * self.global_rank)
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0])[:, 0], target)


def failed(strategy, folder):
    monitor = GeometryMonitor(dirpath=folder, report=False, fail_on=["bad_targets"])
    try:
        train(strategy, OneBadRank(), monitor, source=lambda: m.loader(m.vectors(216), 9), max_epochs=2)
    except FindingError as error:
        return str(error), sum(term["first"]["entries"] for term in monitor._record().steps.terms)


def audited(wrap):
    """The test split is one batch, so the second rank has none of it."""
    (x, y), (u, v) = m.vectors(700), m.vectors(30, seed=1)
    x[600], u[3], y[::17] = x[5] + 1e-3, x[70], 0
    torch.manual_seed(0)
    x[100:700:12] = x[100] + 1e-3 * torch.randn(50, 8)  # A group, whose members lie on both ranks.
    return audit(wrap(m.settled(m.mlp())), {"train": (x, y), "test": (u, v)}, verbose=False).samples


def metric_results(rank):
    results = {}
    for name, shares in {"uneven": ([*range(90), 100], range(90, 120)), "empty": (range(120), [])}.items():
        rows = torch.tensor(shares[rank], dtype=torch.long)
        for indexed in (True, False) if name == "empty" else (True,):
            collection = MetricCollection([getattr(metrics, kind)() for kind in metrics.__all__], compute_groups=False)
            for part in rows.split(25) if len(rows) else ():
                collection.update(*(column[part] for column in sample()), indices=part if indexed else None)
            results[name, indexed] = collection.compute()
    return results


def plain_loop(rank, folder, wrap):
    """The loop that a Trainer would run, with each rank on its share of the data."""
    model = Model()
    model.net.drop.p = 0
    wrapped, samples = wrap(model), data().dataset
    shard = DataLoader(samples, 9, sampler=DistributedSampler(samples, shuffle=False))
    optimizer, tracker = model.configure_optimizers(), Tracker(wrapped, shard, dirpath=folder, report=False)
    tracker.measure(0)
    for epoch in range(2):
        train_epoch(wrapped, optimizer, shard)
        state, tracker = tracker.state_dict(), Tracker(wrapped, shard, dirpath=folder, report=False)
        tracker.load_state_dict(state)
        tracker.measure(4 * (epoch + 1), epoch)
    # One rank may measure a bare module without the others.
    alone = Tracker(Model(), samples).measure(0) if rank == 0 else None
    return {"history": tracker.history, "alone": alone}


def loops(rank, folder):
    model, monitor = Model(), GeometryMonitor(report=False, dirpath=folder / "callback")
    model.net.drop.p = 0
    samples = data().dataset
    train(
        "ddp", model, monitor, source=lambda: DataLoader(samples, 9, sampler=DistributedSampler(samples, shuffle=False))
    )
    return {"callback": monitor.history, "ddp": plain_loop(rank, folder / "loop", DistributedDataParallel)}


READINGS = {
    "tags": lambda: (Tagger(), m.loader(batch_size=7, **tagged()), {"points": "tokens", "probe_size": 70}),
    "pixels": lambda: (Segmenter().net, m.loader((pictures()["image"],), 3), {"points": "tokens"}),
    "targets": lambda: (m.mlp(), m.loader((m.vectors()[0], torch.rand(48)), 7), {}),
    "partners": lambda: (Towers(), m.loader(two_views(), 7), {"pairs": ("net", "other")}),
    "previous layers": lambda: (deep(5, 8), m.loader(batch_size=7), {"reference": "previous"}),
    "against a layer": lambda: (deep(5, 8), m.loader(batch_size=7), {"reference": "9"}),
    "one layer": lambda: (deep(2, 8), m.loader(batch_size=64), {"layers": "1"}),
    "many BatchNorms": lambda: (stack(6), m.loader(batch_size=7), {}),
}


def readings(name, wrap):
    torch.manual_seed(0)
    model, probe, options = READINGS[name]()
    return Tracker(wrap(model), probe, **options).measure()


class Witness(Metric):
    """Notes the width of each layer that this process computes, and fails at the last."""

    widths = []

    def update(self, features):
        Witness.widths.append(features.shape[1])
        if features.shape[1] == 36:
            raise ValueError("too narrow")

    def compute(self):
        return torch.tensor(dist.get_rank())


def shared_geometry(folder):
    monitor, held = GeometryMonitor(metrics=["default", Witness()], dirpath=folder, report=False), []
    run = Evaluation.run

    def noting_rows(evaluation, *arguments):
        held.append(list(evaluation.captured.rows))
        return run(evaluation, *arguments)

    with patch.object(Evaluation, "run", noting_rows):
        result = train("ddp", Model(), monitor, max_epochs=1)
    return result | {"widths": set(Witness.widths), "held": held[-1], "last": monitor.history[-1]}


def main(folder, rank):
    results = {}
    # Each rank has its own folder, as on nodes with no shared disk.
    own = folder / f"rank{rank}"
    for name, strategy in STRATEGIES.items():
        results[name, "bare"] = train(strategy(), Model())
        results[name, "monitored"] = monitored(name, Model(), own / name)
        results[name, "step only"] = monitored(name, StepOnly(), own / "other")
        results[name, "stream"] = monitored(name, Model(), own / "other", lambda: m.loader(m.Stream(count=SIZE), 9))
        results[name, "findings"] = with_findings(strategy(), own / "other")
        results[name, "stopped"] = stopped(strategy(), own / "other")
        results[name, "failed"] = failed(strategy(), own / "other")
        for failing in (0, 1):
            results[name, "fault", failing] = monitored(name, Model(failing), own / "other", strict=False)
    saver = ModelCheckpoint(folder / "saved", monitor="geom_scale/net.relu2")
    results["watched"] = train("ddp", Model(), saver, GeometryMonitor(report=False), enable_checkpointing=True)
    results["loops"] = loops(rank, own)
    results["readings"] = {name: readings(name, DistributedDataParallel) for name in READINGS}
    results["shared geometry"] = shared_geometry(own / "other")
    results["audit"] = audited(DistributedDataParallel)
    results["metrics"] = metric_results(rank)
    try:
        train(ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2), Model(), GeometryMonitor())
    except ValueError as error:
        results["tensor parallel"] = str(error)
    torch.save(results, folder / f"results{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
