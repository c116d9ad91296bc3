"""The benchmarks by name, in the order of the table."""

import logging
import warnings
from importlib import import_module

from benchmarks.harness import Bench, Row

# Each is imported only when it runs, since an earlier version of the package lacks what some need.
SUITE = {
    "layers": "measuring",
    "operations": "operations",
    "cifar_cnn": "measuring",
    "resnet": "measuring",
    "new_resnet": "measuring",
    "launches": "measuring",
    "vgg": "measuring",
    "language_model": "measuring",
    "two_ranks": "ranks",
    "epoch": "training",
    "short_epochs": "training",
    "real_steps": "training",
    "stable_pretraining": "rival",
    "budget": "training",
    "repeated": "training",
    "sketch": "sketching",
    "noise": "noise",
    "boundary": "boundary",
    "scaling": "boundary",
    "page": "page",
}


def run(name: str, bench: Bench) -> list[Row]:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    return list(getattr(import_module(f"benchmarks.{SUITE[name]}"), name)(bench))
