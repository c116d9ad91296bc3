"""The main job on each device, real or pretended."""

import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from lightning_geom.reporting import load_run
from tests.models import steps
from tests.reference import assert_same_scalars
from tests.test_app import train  # noqa: F401  A fixture.


@pytest.fixture
def photos(tmp_path):
    """Patches of the two photographs that scikit-learn ships, with one class for each."""
    for label, photo in enumerate(load_sample_images().images):
        for number in range(60):
            folder = tmp_path / "photos" / ("train" if number % 2 else "test") / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            top, left = 64 * (number // 10), 64 * (number % 10)
            Image.fromarray(photo[top : top + 64 : 2, left : left + 64 : 2]).save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize("model", ["default", "cifar_cnn"])
def test_the_job_reaches_its_report_with_the_numbers_of_a_cpu_at_step_0(model, device, photos, train):  # noqa: F811
    command = "" if model == "default" else f"model=cifar_cnn data=image_folder data.root={photos}"
    options = {"builtin_data": model == "default"}
    expected = load_run(train(command, "cpu", **options))
    folder = train(f"{command} trainer.accelerator={device} callbacks.geometry.report=true", "device", **options)
    found = load_run(folder)
    assert steps(found) == steps(expected) and (folder / "geometry/report.html").exists() and not found.warnings
    # A real GPU's convolutions use TF32.
    assert_same_scalars(found.history[0], expected.history[0], 0.02)
    assert_same_scalars(found.baseline, expected.baseline, 0.02)
