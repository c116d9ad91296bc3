"""Run by `test_rank_setups.py` as each of two processes: every wrapping, crossed with every way to use the monitor."""

import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, Sampler, TensorDataset

from lightning_geom import BoundaryScan, GeometryMonitor
from tests import models as m

SIZE = 45  # An odd number of batches.
CPU = torch.device("cpu")


class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 16), nn.Tanh())


class Net(nn.Module):
    """As in a transformer, the stem and the head stay with the root."""

    def __init__(self):
        super().__init__()
        self.stem, self.act, self.head = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)
        self.units = nn.Sequential(Unit(), Unit())

    def forward(self, x):
        return self.head(self.units(self.act(self.stem(x))))


class Model(m.Plain):
    def __init__(self, wrapping="ddp"):
        torch.manual_seed(0)
        super().__init__(Net())
        self.wrapping, self.seen = wrapping, {"batches": []}

    def configure_model(self):
        if self.wrapping == "fsdp by hand" and not isinstance(self.net, FullyShardedDataParallel):
            self.net = CpuFSDP({Unit}).wrap(self.net)
        elif self.wrapping == "fsdp2":
            for unit in (self.net.stem, *self.net.units, self.net):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        self.seen["batches"].append(len(batch[0]))
        return F.cross_entropy(self(batch[0] / 2), batch[1])

    def on_train_batch_end(self, *_):
        with torch.no_grad():  # An edit after our pass, which must not be undone by weights that the pass gathered.
            for parameter in self.parameters():
                parameter.mul_(0.99)


class Gathers(Model):
    def forward(self, x):
        return self.net(self.all_gather(x)[self.global_rank])


class Writes(Model):
    """Its step writes to weights that no measured layer depends on, and after each update it rebinds others."""

    def loss(self, batch):
        self.net.head.weight.data.mul_(1.01)
        return super().loss(batch)

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        if self.wrapping != "fsdp2":
            self.net.head.bias.data = self.net.head.bias.data + 0.1


class CpuFSDP(FSDPStrategy):
    """Lightning's strategy insists on a GPU only through `device_id`."""

    def __init__(self, units=None, how=ShardingStrategy.FULL_SHARD):
        super().__init__()
        self.units, self.how = units, how

    def wrap(self, model):
        policy = self.units and ModuleWrapPolicy(self.units)
        return FullyShardedDataParallel(model, None, self.how, None, policy, device_id=CPU, use_orig_params=True)

    def _setup_model(self, model):
        return (
            model if any(isinstance(part, FullyShardedDataParallel) for part in model.modules()) else self.wrap(model)
        )


WRAPPINGS = {
    "ddp": lambda: DDPStrategy(timeout=timedelta(seconds=60)),
    "fsdp, all at the root": CpuFSDP,
    "fsdp, units": lambda: CpuFSDP({Unit}),
    "fsdp, SHARD_GRAD_OP": lambda: CpuFSDP({Unit}, ShardingStrategy.SHARD_GRAD_OP),
    "fsdp by hand": CpuFSDP,
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}


def samples():
    return TensorDataset(*m.vectors(SIZE))


class Shuffles(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class OwnShare(Sampler):
    """It does not tell that it is sharded."""

    def __len__(self):
        return 23

    def __iter__(self):
        return iter([*range(dist.get_rank(), SIZE, 2), 0][:23])


def stream(count=SIZE):
    return m.loader(m.Stream(count=count), 9)


def inner_units(module, batch):
    return module.net.units(module.net.act(module.net.stem(batch[0] / 2)))


# Each use: the data, the monitor's options, whether it scans, and the Trainer's options.
USES = {
    "baseline and scan": (lambda: (DataLoader(samples(), 9), DataLoader(samples(), 9)), {}, True, {}),
    "streams": (lambda: (stream(), stream(27)), {"every_n_steps": 2}, False, {}),
    "resumed stream": (lambda: (stream(),), {}, False, {}),
    "resumed scan": (lambda: (DataLoader(samples(), 9, sampler=Shuffles(samples())),), {}, True, {}),
    "uneven streams": (
        lambda: (stream(SIZE + 18 * dist.get_rank()),),
        {},
        False,
        {"max_epochs": -1, "max_steps": 13},
    ),
    "gathers": (lambda: (DataLoader(samples(), 9), DataLoader(samples(), 9)), {}, True, {}),
    "own sampler": (
        lambda: (DataLoader(samples(), 9, sampler=OwnShare()),),
        {"probe": samples()},
        True,
        {"use_distributed_sampler": False},
    ),
    "writes": (lambda: (DataLoader(samples(), 9),), {}, False, {}),
    "inner units": (lambda: (DataLoader(samples(), 9),), {"forward_fn": inner_units}, False, {}),
}
SETUPS = [
    *((wrapping, use) for wrapping in WRAPPINGS for use in list(USES)[:4]),
    *(("ddp", use) for use in ("uneven streams", "gathers", "own sampler")),
    ("fsdp2", "inner units"),
    *((wrapping, "writes") for wrapping in ("fsdp, SHARD_GRAD_OP", "fsdp by hand", "fsdp2")),
]


class WholeWeights(Callback):
    """At the end, and at the end of the last epoch before the module's own edit, as the monitor sees them."""

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.max_steps < 0 and trainer.is_last_batch and trainer.current_epoch == 1:
            self.at_last_step = self.read(trainer)

    def on_train_end(self, trainer, module):
        self.final = self.read(trainer)

    def read(self, trainer):
        root = trainer.strategy.model
        is_fsdp = any(isinstance(part, FullyShardedDataParallel) for part in root.modules())
        with FullyShardedDataParallel.summon_full_params(root) if is_fsdp else nullcontext():
            return {
                name.replace("_fsdp_wrapped_module.", ""): (p.full_tensor() if hasattr(p, "full_tensor") else p)
                .detach()
                .clone()
                for name, p in trainer.lightning_module.named_parameters()
            }


def run(wrapping, use, folder, watched):
    data, options, scans, settings = USES[use]
    shared = {"dirpath": folder / "geometry", "strict": True, "report": False}
    saver, resume = ModelCheckpoint(folder, "saved", enable_version_counter=False), None
    for epochs in (1, 2) if use.startswith("resumed") else (2,):
        seed_everything(3, verbose=False)
        model, weights = {"gathers": Gathers, "writes": Writes}.get(use, Model)(wrapping), WholeWeights()
        monitor = GeometryMonitor(random_baseline=True, **shared, **options)
        callbacks = [monitor, *([BoundaryScan(**shared)] if scans else [])] if watched else []
        saving = [saver] if epochs == 1 else []
        chosen = {"max_epochs": epochs, "enable_checkpointing": bool(saving)} | settings
        trainer = m.make_trainer(*callbacks, weights, *saving, strategy=WRAPPINGS[wrapping](), devices=2, **chosen)
        trainer.fit(model, *data(), ckpt_path=resume)
        resume = folder / "saved.ckpt"
    return {
        "world_size": trainer.world_size,
        "state": ({name: p.tolist() for name, p in weights.final.items()}, model.seen, torch.get_rng_state().tolist()),
        "weights": getattr(weights, "at_last_step", weights.final),
        "step": trainer.global_step,
        "history": monitor.history,
        "baseline": monitor.baseline,
        "folder": folder / "geometry",
    }


def main(folder, rank):
    dist.init_process_group("gloo", rank=rank, world_size=2, timeout=timedelta(seconds=60))
    results = {
        (*setup, watched): run(*setup, folder / f"{number}-{watched}", watched)
        for number, setup in enumerate(SETUPS)
        for watched in (False, True)
    }
    torch.save(results, folder / f"results{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
