"""What each layer of a network does to the geometry of its data, while it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_geom import functional, metrics, reporting, theory
    from lightning_geom._errors import GeometryWarning
    from lightning_geom.auditing.api import audit
    from lightning_geom.callbacks.monitor import GeometryMonitor
    from lightning_geom.callbacks.scan import BoundaryScan
    from lightning_geom.findings.finding import Finding, FindingError
    from lightning_geom.measurement.snapshot import Snapshot
    from lightning_geom.metrics._registry import LayerView, register_quantity
    from lightning_geom.monitoring.comparison import compare
    from lightning_geom.monitoring.standalone import Tracker, measure
    from lightning_geom.runtime.state.weights import init_gaussian

__all__ = [
    "BoundaryScan",
    "Finding",
    "FindingError",
    "GeometryMonitor",
    "GeometryWarning",
    "LayerView",
    "Snapshot",
    "Tracker",
    "audit",
    "compare",
    "functional",
    "init_gaussian",
    "measure",
    "metrics",
    "register_quantity",
    "reporting",
    "theory",
]

_HOMES = {
    "BoundaryScan": "callbacks.scan",
    "Finding": "findings.finding",
    "FindingError": "findings.finding",
    "GeometryMonitor": "callbacks.monitor",
    "GeometryWarning": "_errors",
    "Snapshot": "measurement.snapshot",
    "LayerView": "metrics._registry",
    "Tracker": "monitoring.standalone",
    "register_quantity": "metrics._registry",
    "init_gaussian": "runtime.state.weights",
    "measure": "monitoring.standalone",
    "audit": "auditing.api",
    "compare": "monitoring.comparison",
}


def __getattr__(name: str) -> Any:
    # On first use, because importing Lightning or torchmetrics also loads pyplot and torchvision.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
