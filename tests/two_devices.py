"""Run by `test_two_devices.py` as each of two processes, each with a CUDA device that is real or pretended."""

import os
import sys
import warnings
import weakref
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lightning_geom import BoundaryScan, GeometryMonitor, GeometryWarning, Tracker
from lightning_geom.runtime.ranks.group import Ranks
from tests import models as m
from tests.pretended import pretended
from tests.pretended.nccl import PretendedDDP, pretended_nccl
from tests.two_ranks import READINGS, SIZE, Model, data

IS_REAL = os.environ.get("TWO_DEVICES") == "real"


def run(model, *callbacks, stage="fit", source=data):
    seed_everything(3, verbose=False)
    strategy = DDPStrategy() if IS_REAL else PretendedDDP()
    trainer = m.make_trainer(*callbacks, accelerator="cuda", devices=2, strategy=strategy, num_sanity_val_steps=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        getattr(trainer, stage)(model, *([source(), data()] if stage == "fit" and source is data else [source()]))
    return {
        "world_size": trainer.world_size,
        "weights": [parameter.flatten().tolist() for parameter in model.parameters()],
        "generator": torch.cuda.get_rng_state().tolist(),
        "warnings": [str(warning.message) for warning in caught if warning.category is GeometryWarning],
        "history": callbacks[0].history if callbacks else [],
    }


HELD = []


@m.spy
def held():
    return HELD


class Hungry(Model):
    """Runs out of memory on the second rank, in probe batches of more than four samples after step 0."""

    def __init__(self):
        super().__init__()
        self.net.relu1.register_forward_pre_hook(self.allocate)

    still_held, is_validating = [], False

    def on_validation_start(self):
        self.is_validating = True

    def on_validation_end(self):
        self.is_validating = False

    def allocate(self, _, args):
        is_probe = not self.training and not self.is_validating
        if is_probe and self.global_step and self.global_rank == 1 and len(args[0]) > 4:
            activations = args[0].new_empty(1000)
            held().append(weakref.ref(activations))
            raise torch.OutOfMemoryError("CUDA out of memory")

    def on_train_batch_start(self, *_):
        Hungry.still_held += [tensor for tensor in held() if tensor() is not None]


class InInferenceMode(Model):
    def on_validation_start(self):
        assert torch.is_inference_mode_enabled()


def in_a_group_of_its_own(rank, device):
    """The second rank trains alone, and measures while the first does something else."""
    groups = [dist.new_group([number]) for number in range(2)]
    wrapped = DistributedDataParallel(Model().to(device), process_group=groups[rank])
    return Tracker(wrapped, data()).measure() if rank == 1 else None


def reading(name, device):
    torch.manual_seed(0)
    model, probe, options = READINGS[name]()
    return Tracker(DistributedDataParallel(model.to(device)), probe, **options).measure()


def sent_tensors(rank, device):
    sent = [torch.ones(2, device=device), torch.ones(2, device=device, requires_grad=True), torch.ones(2)]
    return [str(tensor.device) for tensor in Ranks(rank, 2, device).broadcast(sent)]


def scenarios(folder, rank):
    options = {"dirpath": folder / "geometry", "strict": True, "report": False}
    device, stream = torch.device("cuda", rank), lambda: m.loader(m.Stream(count=SIZE), 9)
    results = {
        "bare": run(Model()),
        "fit": run(Model(), GeometryMonitor(random_baseline=True, **options), BoundaryScan(**options)),
        "stream": run(Model(), GeometryMonitor(**options), source=stream),
        "validate": run(InInferenceMode(), GeometryMonitor(**options), stage="validate"),
        "hungry": run(Hungry(), GeometryMonitor(**options)) | {"held": (len(HELD), len(Hungry.still_held))},
        "readings": {name: reading(name, device) for name in READINGS},
        "sent": sent_tensors(rank, device),
    }
    return results | {"own group": in_a_group_of_its_own(rank, device)}


def main(folder, rank):
    with ExitStack() as stack:
        if IS_REAL:
            torch.cuda.set_device(rank)
        dist.init_process_group("nccl" if IS_REAL else "gloo", rank=rank, world_size=2)
        if not IS_REAL:
            stack.enter_context(pretended("cuda", index=rank, count=2))
            calls = stack.enter_context(pretended_nccl())
        results = scenarios(folder, rank)
        assert IS_REAL or {"all_reduce", "broadcast", "reduce", "scatter"} <= set(calls)
    torch.save(results, folder / f"results{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
