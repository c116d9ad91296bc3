"""Auditing a data set with a model, without a Trainer."""

import sys
from os import PathLike
from typing import Any

from torch import nn

from lightning_geom.auditing.auditor import Auditor, Presentation
from lightning_geom.auditing.result import Audit, write_files
from lightning_geom.auditing.showing import ShowFn
from lightning_geom.auditing.splits import as_splits
from lightning_geom.measurement.options import Options, check_function, check_module, reject_unknown
from lightning_geom.probing.options import MAX_FEATURES, MAX_MEMORY_GIB, ForwardFn, Layers
from lightning_geom.probing.reading.masks import MaskFn
from lightning_geom.probing.reading.pooling import Pooling
from lightning_geom.probing.samples.class_names import ClassNames, check_class_names
from lightning_geom.probing.samples.labels import LabelFn
from lightning_geom.reporting.page.html import write_report
from lightning_geom.runtime.faults import Faults
from lightning_geom.runtime.wrappers import is_writer, loop_runtime
from lightning_geom.storage.files import as_argument, locate, set_aside
from lightning_geom.storage.reader import AUDIT_FILES, REPORT


def checked_presentation(
    class_names: ClassNames, show_fn: ShowFn | None, description: str | None = None
) -> Presentation:
    check_class_names(class_names)
    check_function("show_fn", show_fn, "dataset", "index")
    return Presentation(class_names, show_fn, description)


def _store(result: Audit, dirpath: str | PathLike[str], writes_report: bool) -> None:
    folder = locate(dirpath)
    with Faults("audit", "nothing", "The result is returned all the same.").tolerating(f"Writing to {folder}"):
        set_aside(folder, AUDIT_FILES)
        write_files(result, folder)
        result.dirpath = as_argument(folder, dirpath)
        if writes_report:
            write_report(folder, path=folder / REPORT)


def audit(
    model: nn.Module,
    data: Any,
    *,
    dirpath: str | PathLike[str] | None = None,
    class_names: ClassNames = None,
    show_fn: ShowFn | None = None,
    description: str | None = None,
    layers: Layers = None,
    forward_fn: ForwardFn | None = None,
    label_fn: LabelFn | None = None,
    mask_fn: MaskFn | None = None,
    pooling: Pooling = None,
    max_features: int | None = MAX_FEATURES,
    max_memory_gib: float = MAX_MEMORY_GIB,
    report: bool = True,
    verbose: bool = True,
    seed: int = 0,
    **unknown: Any,
) -> Audit:
    """Find wrong labels, confused classes, duplicates and leaks in a data set, from several layers of a model.

    It trains nothing, and leaves the model as it was. If the model is wrapped by DDP, FSDP or a distributed Fabric,
    all ranks must call it, and they share the work. The other options are those of `GeometryMonitor`.

    Args:
        model: Any module, best a pretrained one or one that has not yet memorised these labels.
        data: A batch such as `(x, y)`, a map-style Dataset or DataLoader, or a mapping of such splits by name.
        dirpath: Where `samples.csv` and `report.html` go. By default no file is written.
        class_names: A list by class number, or a mapping. By default, those of the data set or the model.
        show_fn: `(dataset, index)`, to give a text or an image for the report.
        description: What the data and the weights are, for the top of the report.
        layers: By default, four that end at the features.
        verbose: Whether to say how long it will take, and to show progress.

    Returns:
        The result, with a row for each sample in `samples`.

    Examples:
        >>> import torch
        >>> y = torch.arange(300) % 3
        >>> x = torch.randn(300, 8, generator=torch.Generator().manual_seed(0)) + 6 * torch.eye(8)[y]
        >>> y[5] = 0
        >>> found = audit(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)), (x, y), verbose=False).samples
        >>> [index for index, is_wrong in zip(found["index"], found["is_label_error"]) if is_wrong]
        [5]
    """
    reject_unknown(audit, unknown)
    options = Options(
        layers=layers,
        forward_fn=forward_fn,
        label_fn=label_fn,
        mask_fn=mask_fn,
        pooling=pooling,
        max_features=max_features,
        max_memory_gib=max_memory_gib,
        seed=seed,
    )
    presentation = checked_presentation(class_names, show_fn, description)
    check_module(model)
    splits = as_splits(data)
    runtime = loop_runtime(model)
    options.check_model(runtime.model)
    faults = Faults()
    faults.is_rank_zero = runtime.ranks.rank == 0
    auditor = Auditor(runtime, options, faults.note)
    for name, split in splits.items():
        auditor.add_split(name, split)
    result = auditor.run(presentation, (lambda text: print(text, file=sys.stderr)) if verbose else None).result
    if dirpath is not None and is_writer(runtime.ranks):
        _store(result, dirpath, report)
    return result
