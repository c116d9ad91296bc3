"""The entry point. It imports nothing heavy before it knows that the `train` extra is there."""

import sys
from importlib.util import find_spec

_TRAIN_EXTRA = ("hydra", "torchvision", "sklearn", "rich")


def main() -> None:
    if missing := [name for name in _TRAIN_EXTRA if find_spec(name) is None]:
        sys.exit(f"error: {', '.join(missing)} not installed. In the project's folder, run: pip install '.[train]'")
    from lightning_geom.experiments.app import run

    run()
