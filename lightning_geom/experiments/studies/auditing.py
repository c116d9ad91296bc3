"""Auditing a data set with the network as `init` leaves it."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lightning_geom import audit
from lightning_geom._errors import listed
from lightning_geom.experiments.datamodule import Data
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.folder_layout import read_layout
from lightning_geom.experiments.job import Job
from lightning_geom.experiments.splits import Samples, Splits


def _folder(job: Job, layout: str) -> tuple[dict[str, Samples], str]:
    """Return a folder's splits with a description. A damaged file is left for the audit to name."""
    config, model = job.config.data, job.config.model
    root, size = Path(config.root).expanduser(), model.input_size or config.size
    found = read_layout(root, size, layout)
    # A mean image is that of the training split, as it was for a checkpoint. Otherwise the job needs only the shape.
    if model.normalize != "mean_image":
        classes = next(iter(found.splits.values())).classes or ["none"]
        blank = Samples(torch.zeros(1, 3, size, size, dtype=torch.uint8), [0], classes)
        job.data = Data(Splits(root.resolve().name, None, blank), model.input_size, model.normalize)
    taken, other = ("splits", "classes") if found.has_split_folders else ("classes", "splits")
    text = f"The images are in {root.resolve()}, whose folders were taken for {taken} (or set study.layout={other})."
    if found.skipped:
        (listing := job.folder / "audit" / "skipped_files.txt").parent.mkdir(parents=True, exist_ok=True)
        lines = (f"{path}: {reason}\n" for path, reason in found.skipped.items())
        listing.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
        text += f" Not audited: {listed(list(found.skipped))}. {listing.name} gives each with the reason."
    return found.splits, text


def _splits(job: Job, layout: str) -> tuple[dict[str, Samples], str]:
    if job.config.data.get("name") == "image_folder":
        return _folder(job, layout)
    if not isinstance(job.data, Data):
        raise UsageError("This experiment takes the built-in kinds of data. For your own, call `lightning_geom.audit`.")
    given = {"train": job.data.splits.train, "validation": job.data.splits.val}
    splits = {name: samples for name, samples in given.items() if samples is not None}
    return splits, f"The data are {job.data.splits.name}."


def audit_data(job: Job, batch_size: int, max_memory_gib: float, layout: str = "auto") -> None:
    """Write `samples.csv` and `report.html`, and print the summary."""
    splits, data = _splits(job, layout)
    print(data)
    device = job.trainer([], logged=False).strategy.root_device
    folder = job.folder / "audit"
    result = audit(
        job.model().to(device),
        {
            name: DataLoader(samples, batch_size, num_workers=job.config.data.num_workers)
            for name, samples in splits.items()
        },
        forward_fn=lambda net, batch: net(job.data.prepare(batch[0])),
        dirpath=folder,
        description=f"{data} They passed through model={job.config.model.name} with init={job.config.init.name}.",
        max_memory_gib=max_memory_gib,
        seed=job.config.seed,
    )
    print(result)
    job.outputs |= {"report": folder / "report.html", "samples": folder / "samples.csv"}
