"""What programs written against a release can depend on, read from the package as it is now."""

import dataclasses
import inspect
import tomllib
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf

import lightning_geom
from lightning_geom import GeometryMonitor, Tracker
from lightning_geom.findings.finding import RULES
from lightning_geom.metrics._registry import REGISTRY
from tests import models as m

ROOT = Path(__file__).parents[1]


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [
        f"{'*' if p.kind is p.KEYWORD_ONLY else place} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for place, p in enumerate(named)
    ]


def _exports():
    packages = (getattr(lightning_geom, name) for name in ("functional", "metrics", "reporting", "theory"))
    for module in (lightning_geom, *packages):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def names():
    """Each public name with its arguments, their places and their defaults."""
    found = {}
    for name, value in _exports():
        has_signature = callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
        found[name] = _arguments(value) if has_signature else []
    found["commands"] = list(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"])
    return found


def members():
    """The public fields, properties and methods that our classes define, the methods with their arguments."""
    found = {}
    for name, kind in ((name, value) for name, value in _exports() if inspect.isclass(value)):
        ours = [base for base in kind.__mro__ if base.__module__.startswith("lightning_geom")]
        own = {member for base in ours for member in vars(base)}
        if dataclasses.is_dataclass(kind):
            own |= {field.name for field in dataclasses.fields(kind)}
        # Which of Lightning's hooks a callback uses is its own affair.
        hooks = {hook for hook in dir(GeometryMonitor) if hook.startswith("on_")}
        found[name] = sorted(member for member in own - hooks if not member.startswith("_"))
        for member in found[name]:
            if inspect.isfunction(method := getattr(kind, member, None)):
                found[f"{name}.{member}"] = _arguments(method)
    return found


def vocabulary():
    """The words that options and results use."""
    return {"quantities": sorted(REGISTRY), "findings": sorted(RULES)}


def _options(node, prefix=""):
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _options(value, f"{prefix}{key}.")


def configs():
    files = sorted((ROOT / "conf").rglob("*.yaml"))
    return {
        file.relative_to(ROOT / "conf").as_posix(): list(_options(OmegaConf.to_container(OmegaConf.load(file))))
        for file in files
    }


def keys(folder):
    logger = CSVLogger(folder)
    on_request = ["default", "rankme", "hamming_distortion", "CoveringNumber"]
    first = GeometryMonitor(report=False, random_baseline=True, metrics=on_request, layers="net.relu2")
    trainer = m.make_trainer(first, GeometryMonitor(report=False), logger=logger, max_epochs=1)
    trainer.fit(m.Plain(), m.loader())
    return {
        "logged": sorted(key for key in logger.experiment.metrics_keys if key.startswith("geom")),
        "callback_metrics": sorted(key for key in trainer.callback_metrics if key.startswith("geom")),
        "files": sorted(path.relative_to(first.dirpath).as_posix() for path in first.dirpath.rglob("*.*")),
    }


def further_keys(folder):
    """Of a further probe, a regression, partners and a `Tracker`."""
    logger, (x, y) = CSVLogger(folder), m.vectors()
    callback = GeometryMonitor(report=False, log="all", layers="net.relu2", extra_probes={"train": "train"})
    m.make_trainer(callback, logger=logger, max_epochs=1).fit(m.Plain(), m.loader(), m.loader())
    tracker = Tracker(m.mlp(), (x, y + x[:, 0]), layers="relu2", pairs=("fc1", "relu1"))
    tracker.measure()
    return {
        "logged": sorted(key for key in logger.experiment.metrics_keys if key.startswith("geom")),
        "files": sorted(path.relative_to(callback.dirpath).as_posix() for path in callback.dirpath.rglob("[!.]*.*")),
        "tracker": sorted(tracker.scalars()),
    }
