"""From a command line to jobs."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_geom._errors import ProbeError, unknown
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.job import run_job

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _option_names(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _option_names(value, f"{prefix}{key}.")


def _explain(error: Exception) -> str:
    if (match := re.match(r"Could not override '([^']+)'", str(error))) is None:
        return str(error).partition("Config search path")[0].strip()
    groups = [word for word in sys.argv[1:] if re.fullmatch(r"\w+=\w+", word) and (CONF / word.split("=")[0]).is_dir()]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        known = _option_names(OmegaConf.to_container(hydra.compose("config", groups)))
    return f"{unknown('option', match[1], [*known, 'experiment'])} To add a new one, write +{match[1]}=..."


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def _job(config: DictConfig) -> float | None:
    try:
        return run_job(config)
    except (UsageError, ProbeError) as error:
        # A loader's worker puts its traceback in front of the message.
        message = str(error).rpartition("UsageError: ")[2].strip()
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            logging.getLogger("lightning_geom").error("Job %s failed: %s", HydraConfig.get().job.num, message)
        # Hydra runs the other jobs of a sweep first, and then raises this.
        raise UsageError(message) from None


def _escaped(word: str) -> str:
    """Hydra refuses a bare `=` in a plain value, and Lightning names its checkpoints `epoch=2-step=3.ckpt`."""
    key, sign, value = word.partition("=")
    is_plain = not key.startswith("-") and not set(value) & set("'\"\\([{")
    return key + sign + value.replace("=", "\\=") if is_plain else word


def run() -> None:
    sys.argv[1:] = map(_escaped, sys.argv[1:])
    # Hydra then raises its errors, instead of printing them with a traceback.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sys.path.append(str(Path.cwd()))  # For the user's own classes.
    try:
        _job()
    except UsageError as error:
        sys.exit(f"error: {error}")
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_explain(error)}")
    except yaml.YAMLError as error:
        sys.exit(f"error: a config is not valid YAML: {' '.join(str(error).split())}")
