"""The audit beside cleanlab on real data, and its cost at scale. It prints the tables of docs/audit.md."""

import argparse
import csv
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.transforms import v2
from torchvision.transforms.functional import normalize

from benchmarks.harness import process_bytes, release_freed_memory
from lightning_geom import audit, functional
from lightning_geom.auditing.auditor import Auditor
from lightning_geom.experiments import initialisation, models
from lightning_geom.experiments.datamodule import Data
from lightning_geom.experiments.image_folder import image_folder
from lightning_geom.probing.options import ReadingOptions
from lightning_geom.runtime.passes import Runtime

T = TypeVar("T")


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _rows(net: nn.Module, data: Any) -> list[Tensor]:
    """Return the rows that the audit reads, so that cleanlab can be given the same."""
    auditor = Auditor(Runtime(net), ReadingOptions(), lambda _: None)
    auditor.add_split("data", data)
    return list(auditor.splits[0].read(auditor.effort().most_features, False, lambda _: None).rows.values())


def _cleanlab_labels(rows: Tensor, labels: Tensor) -> tuple[Any, Any]:
    """Return cleanlab's ranking and flags, from cross-validated probabilities as its guide advises."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    x, y = StandardScaler().fit_transform(rows.numpy()), labels.numpy()
    chances = cross_val_predict(LogisticRegression(C=0.003, max_iter=60), x, y, cv=5, method="predict_proba")
    return -get_label_quality_scores(y, chances), find_label_issues(y, chances, n_jobs=1)


def _own_labels(layers: list[Tensor], labels: Tensor) -> tuple[Any, Any]:
    probability = functional.label_errors(layers, labels).probability
    return probability, probability > 0.5


def _pictures(root: Path, paths: Sequence[str]) -> Tensor:
    return torch.tensor(np.stack([Image.open(root / path).convert("RGB") for path in paths])).permute(0, 3, 1, 2) / 255


def _for_resnet(pictures: Tensor) -> Tensor:
    return nn.functional.interpolate(
        normalize(pictures, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), 64, mode="bilinear"
    )


def _resnet() -> nn.Module:
    net = resnet18()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net.eval()


def _test_images(root: Path) -> tuple[Tensor, Tensor]:
    """Return CIFAR-10's test images with their classes, in a fixed random order."""
    files = sorted(root.glob("test/*/*"))
    files = [files[k] for k in torch.randperm(len(files), generator=torch.Generator().manual_seed(0))]
    classes = sorted({file.parent.name for file in files})
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    return _pictures(root, [str(file.relative_to(root)) for file in files]), labels


def calibration(arguments: argparse.Namespace) -> Iterator[str]:
    """CIFAR-10's test images, on which no constant was set, with some labels moved to another class at random."""
    pictures, truth = _test_images(arguments.cifar10)
    layers = _rows(_resnet(), (_for_resnet(pictures), truth))
    for size, share in product((500, 2_000, 10_000), (0, 0.03, 0.1)):
        torch.manual_seed(0)
        wrong = torch.rand(len(truth)) < share
        given = truth.where(~wrong, (truth + torch.randint(1, 10, truth.shape)) % 10)
        parts = torch.arange(len(truth)).split(size)
        chances = torch.cat([_own_labels([rows[part] for rows in layers], given[part])[0] for part in parts])
        bands = [(chances > low) & (chances <= high) for low, high in ((0.5, 0.7), (0.7, 0.9), (0.9, 1))]
        shares = [f"{wrong[b].float().mean():.2f} of {b.sum()} at {chances[b].mean():.2f}" for b in bands]
        recall = (chances[wrong] > 0.5).float().mean()
        yield f"sets of {size:,}, {share:.0%} moved: {'; '.join(shares)}; recall {recall:.2f}"


def groups(arguments: argparse.Namespace) -> Iterator[str]:
    """Copies of 100 of CIFAR-10's test images among 3,000 others, split at random."""
    (pictures, labels), net = _test_images(arguments.cifar10), _resnet()
    kinds = {
        "burst": v2.Compose([v2.RandomAffine(0, (0.04, 0.04)), v2.ColorJitter(0.1), v2.GaussianNoise(sigma=0.01)]),
        "augmented": v2.Compose([v2.RandomResizedCrop(32, (0.7, 1.0)), v2.ColorJitter(0.2, 0.2, 0.2)]),
    }
    for (kind, change), size in product(kinds.items(), (2, 8, 30)):
        torch.manual_seed(0)
        source = torch.cat([torch.arange(100).repeat(size), torch.arange(100, 3100)])
        source = source[torch.randperm(len(source))]
        x = _for_resnet(torch.stack([change(pictures[k]) if k < 100 else pictures[k] for k in source]))
        y, cut = labels[source], len(source) * 4 // 5
        found = audit(net, {"train": (x[:cut], y[:cut]), "test": (x[cut:], y[cut:])}, verbose=False)
        flags, real = torch.tensor(found.samples["is_leak"][cut:]), torch.isin(source[cut:], source[:cut])
        yield f"{kind}, groups of {size}: {flags[real].sum()} of {real.sum()} leaks, {flags[~real].sum()} other flags"


def labels(arguments: argparse.Namespace) -> Iterator[str]:
    """CIFAR-10N's first 10,000 images at 64 pixels, through a frozen ResNet-18. The times leave out that pass."""
    table = _table(arguments.truth / "human_labels.csv")
    y = {name: torch.tensor([int(row[f"{name}_label"]) for row in table]) for name in ("aggre", "worse", "clean")}
    layers = _rows(_resnet(), (_for_resnet(_pictures(arguments.cifar10, [row["path"] for row in table])), y["clean"]))
    methods: dict[str, Callable[[Tensor], tuple[Any, Any]]] = {
        "audit": lambda given: _own_labels(layers, given),
        "cleanlab, last layer": lambda given: _cleanlab_labels(layers[-1], given),
        "cleanlab, the same layers": lambda given: _cleanlab_labels(torch.cat(layers[1:], 1), given),
    }
    for method, find in methods.items():
        for name, given in y.items():
            (ranking, flags), seconds = _timed(lambda: find(given))  # noqa: B023
            wrong = given != y["clean"]
            scores = (
                f"AP {average_precision_score(wrong, ranking):.2f}, F1 {f1_score(wrong, flags):.2f}, "
                if wrong.any()
                else ""
            )
            yield f"{method}, {name}: {scores}{int(flags.sum())} flags, {seconds:.0f} s"


def _peak_growth(work: Callable[[], T]) -> tuple[T, float, float]:
    """Return the result, the seconds, and the GiB by which the process grew at most."""
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = process_bytes("VmRSS")
    result, seconds = _timed(work)
    return result, seconds, (process_bytes("VmHWM") - before) / 2**30


def _cleanlab_leaks(rows: Tensor, training: int) -> Any:
    from cleanlab import Datalab

    lab = Datalab({"number": list(range(len(rows)))})
    lab.find_issues(features=rows.numpy(), issue_types={"near_duplicate": {}})
    copies = lab.get_issues("near_duplicate")["near_duplicate_sets"]
    return np.array([any(other < training for other in others) for others in copies[training:]])


def leaks(arguments: argparse.Namespace) -> Iterator[str]:
    """All 60,000 images of CIFAR-10 through a trained `cifar_cnn`, against ciFAIR's list of leaked test images."""
    splits = image_folder(arguments.cifar10, 32)
    assert splits.train is not None
    prepare, net = Data(splits, 32, "mean_image").prepare, models.cifar_cnn((3, 32, 32), 10)
    initialisation.checkpoint(net, str(arguments.checkpoint))
    net = nn.Sequential(_Prepares(prepare), net).eval()
    images = torch.cat([splits.train.inputs, splits.val.inputs])
    with torch.no_grad():
        _, forward = _timed(lambda: [net(part) for part in images[::5].split(64)])
    data = {"train": splits.train, "test": splits.val}
    result, seconds, memory = _peak_growth(lambda: audit(net, data, dirpath=arguments.out))
    listed = {row["test_path"] for row in _table(arguments.truth / "leaks.csv")}
    is_listed = np.array([path in listed for path, _ in splits.val.samples])

    def found(flags: Any) -> str:
        return f"{flags[is_listed].mean():.0%} of {is_listed.sum()} listed leaks, with {flags.sum()} flags"

    flags = np.array(result.samples["is_leak"][len(splits.train) :])
    yield f"audit: {found(flags)}, {seconds:.0f} s or {seconds / (5 * forward):.1f} forward passes, {memory:.2f} GiB"
    features = _rows(net, images)[-1]
    flags, seconds = _timed(lambda: _cleanlab_leaks(features, len(images) - len(splits.val)))
    yield f"cleanlab, last layer: {found(flags)}, {seconds:.0f} s without the pass"


class _Prepares(nn.Module):
    def __init__(self, prepare: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.prepare = prepare

    def forward(self, x: Tensor) -> Tensor:
        return self.prepare(x)


def scale(_: argparse.Namespace) -> Iterator[str]:
    """Ten classes of 16 features, through two layers of width 16."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10))
    for count in (2_000, 20_000, 200_000):  # The first loads the code.
        y = torch.randint(10, (count,))
        data = torch.randn(count, 16) + 4 * torch.eye(16)[y], y
        _, seconds, memory = _peak_growth(lambda: audit(net, data))  # noqa: B023
        yield f"{count:,} samples: {seconds:.0f} s, {memory:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.auditing", description=__doc__)
    jobs = {job.__name__: job for job in (labels, calibration, leaks, groups, scale)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("cifar10", type=Path, nargs="?", help="CIFAR-10 as an image folder")
    parser.add_argument("truth", type=Path, nargs="?", help="a folder with human_labels.csv and leaks.csv")
    parser.add_argument("checkpoint", type=Path, nargs="?", help="for leaks, a cifar_cnn that train.py trained")
    parser.add_argument("--out", type=Path, default=Path("outputs/audit"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    for line in jobs[arguments.job](arguments):
        print(line, flush=True)


if __name__ == "__main__":
    main()
