"""Curves from a Fabric loop. With several devices, all ranks share each measurement."""

import torch
from classifier import digits, small_mlp
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_geom import Tracker


def main() -> Tracker:
    fabric = Fabric(devices=1, loggers=CSVLogger("outputs", "fabric"))
    fabric.launch()
    model, data = small_mlp(), TensorDataset(*digits())
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 1e-3))
    loader = fabric.setup_dataloaders(DataLoader(data, 64, shuffle=True))
    tracker = Tracker(model, data, dirpath="outputs/fabric/geometry")
    for step, (x, y) in enumerate(batch for _ in range(3) for batch in loader):
        if step % 40 == 0:
            tracker.measure(step)
            fabric.log_dict(tracker.scalars(), step)
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()
    fabric.logger.finalize("success")
    tracker.write_report()
    return tracker


if __name__ == "__main__":
    main()
