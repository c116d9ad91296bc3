"""Stored runs in an S3 bucket, on a local server."""

import pytest

from lightning_geom import BoundaryScan, GeometryWarning
from lightning_geom.reporting import load_run
from tests import models as m
from tests.models import loader, make_trainer, monitor, steps
from tests.test_tracker import assert_same_history

pytestmark = pytest.mark.slow

s3fs, moto_server = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")


@pytest.fixture
def store(monkeypatch):
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    system = s3fs.S3FileSystem()
    system.mkdirs("runs", exist_ok=True)
    yield system
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.mark.parametrize("folder", ["s3://runs/geometry", "s3://runs/widths=[9,7]/geometry"])
def test_a_second_run_into_a_folder_is_stored_and_the_first_is_kept(store, folder):
    first, second = (monitor(dirpath=folder, metrics="mean_width", extra_probes={"train": "train"}) for _ in range(2))
    make_trainer(first, BoundaryScan(dirpath=folder, strict=True, report=False)).fit(m.Plain(), loader())
    make_trainer(second, max_epochs=1).fit(m.Plain(), loader())
    for callback, stored in ((second, load_run(folder)), (first, load_run(f"{folder}/previous-1"))):
        assert_same_history(stored, callback)
        assert steps(stored.probes["train"]) == steps(callback)
        assert (stored.hardest is not None) == (callback is first)


def test_a_mistyped_bucket_is_reported_and_not_created(store):
    callback = monitor(dirpath="s3://rusn/geometry", metrics="mean_width", strict=False)
    with pytest.warns(GeometryWarning, match="Writing to s3://rusn/geometry failed"):
        make_trainer(callback).fit(m.Plain(), loader())
    assert steps(callback) == [0, 4, 8] and store.ls("", refresh=True) == ["runs"]
