"""The commands as real processes: from the checkout, and from a wheel installed elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_geom.reporting import load_run
from tests.models import steps
from tests.wandb_file import offline_runs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DDP = "model=cifar_cnn data=digits trainer=ddp_cpu data.download=false data.limit=40 data.batch_size=10 model.epochs=1"


def run(*command, path=None):
    environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--target",
        folder / "site",
        *folder.glob("*.whl"),
    )
    return folder / "site"


@pytest.mark.parametrize("installed", [False, True])
def test_ddp_leaves_one_folder_and_one_run(site, installed):
    command = [site / "bin/lightning-geom"] if installed else [sys.executable, ROOT / "train.py"]
    output = run(*command, *DDP.split(), f"callbacks.geometry.report={installed}", path=site if installed else None)
    (folder,) = Path("outputs").iterdir()
    (logged,) = offline_runs(".")
    # Two steps, and not four, show that two processes shared the data.
    assert steps(load_run(folder)) == list(logged.curve("geom_scale/pool3")) == [0, 2]
    assert output.count("Geometry at step") == 1 and (folder / "geometry/report.html").exists() == installed


def test_importing_loads_nothing_heavy(site):
    script = "import sys, lightning_geom as g; g.functional, g.theory; print(g.__file__, *sys.modules)"
    file, *modules = run(sys.executable, "-c", script, path=site).split()
    assert Path(file).is_relative_to(site)
    assert not {"hydra", "wandb", "torchvision", "matplotlib.pyplot"} & set(modules)
