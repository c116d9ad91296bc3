import gzip
import hashlib
import socket
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import MNIST

from lightning_geom.experiments import datasets, image_folder
from lightning_geom.experiments.errors import UsageError


def test_download_from_a_loopback_server(tmp_path, monkeypatch):
    pixels, labels, resources = (
        np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8),
        bytes(range(6)),
        [],
    )
    for name, _ in MNIST.resources:
        content = (
            struct.pack(">4i", 2051, 6, 28, 28) + pixels.tobytes()
            if "images" in name
            else struct.pack(">2i", 2049, 6) + labels
        )
        (tmp_path / name).write_bytes(packed := gzip.compress(content))
        resources.append((name, hashlib.md5(packed).hexdigest()))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", resources)
        with pytest.raises(datasets.MissingData, match=r"data\.download is false.*root/MNIST/raw"):
            datasets.from_torchvision("mnist", Path("root"), download=False)
        splits = datasets.from_torchvision("mnist", Path("root"), download=True)
        server.shutdown()
    assert np.array_equal(splits.train.inputs[:, 0], pixels) and splits.val.targets == list(range(6))
    assert len(datasets.from_torchvision("mnist", Path("root"), download=False).train) == 6


def test_a_silent_server_is_given_up_on(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{silent.getsockname()[1]}/"])
        monkeypatch.setattr(datasets, "_DOWNLOAD_TIMEOUT_SECONDS", 0.2)
        with pytest.raises(datasets.MissingData, match="timed out"):
            datasets.from_torchvision("mnist", Path("root"), download=True)
    assert socket.getdefaulttimeout() is None


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.mark.parametrize("cache", [0, 2**30])
def test_an_untidy_image_folder(cache, monkeypatch):
    monkeypatch.setattr(image_folder, "_CACHE_BYTES", cache)
    grey = Image.new("RGB", (20, 30), (128, 128, 128))
    for name, image in {
        "a.JPG": grey,
        "b.png": grey.convert("L").resize((7, 5)),
        "c.png": grey.convert("RGBA"),
        "d.jpeg": grey.convert("CMYK"),
        "e.png": Image.fromarray(np.full((9, 9), 128 * 257, np.uint16)),
        "inner/f.PNG": grey.convert("P", palette=Image.Palette.ADAPTIVE),
    }.items():
        save(f"set/train/cat/{name}", image)
    for stray in ("cat/._a.JPG", "cat/notes.txt", ".DS_Store", ".ipynb_checkpoints/x.png", "__MACOSX/x.png", "x.png"):
        Path("set/train", stray).parent.mkdir(exist_ok=True)
        Path("set/train", stray).write_text("no image")
    save("set/train/dog/a.png", grey)
    left_white, exif = Image.new("L", (8, 8)), Image.Exif()
    left_white.paste(255, (0, 0, 4, 8))
    exif[0x0112] = 6  # To be turned clockwise, which puts the left side on top.
    save("set/test/dog/turned.jpg", left_white, exif=exif, quality=100)
    save("set/test/ant/a.png", grey)

    splits = image_folder.image_folder(Path("set"), 8)
    assert splits.train.classes == splits.val.classes == ["ant", "cat", "dog"]
    assert (splits.train.targets, splits.val.targets) == ([1] * 6 + [2], [0, 2])
    images = torch.stack([splits.train[k][0] for k in range(7)])
    assert images.shape == (7, 3, 8, 8) and (images.int() - 128).abs().max() <= 1
    assert splits.val[1][0][:, :4].min() > 200 and splits.val[1][0][:, 4:].max() < 50


def test_image_folder_errors():
    with pytest.raises(UsageError, match="neither val/ nor test/"):
        image_folder.image_folder(Path("set"), 8)
    save("set/val/cat/broken.jpg", Image.effect_noise((64, 64), 50))
    Path("set/val/cat/broken.jpg").write_bytes(Path("set/val/cat/broken.jpg").read_bytes()[:900])
    with pytest.raises(UsageError, match=r"val/cat/broken\.jpg"):
        image_folder.image_folder(Path("set"), 8)


@pytest.mark.parametrize("held_out", ["Val", "VALID", "validation"])
def test_split_folders_have_many_names(held_out):
    for split, count in (("Train", 1), (held_out, 3), ("test", 2)):
        for number in range(count):
            save(f"set/{split}/cat/{number}.png", Image.new("L", (4, 4)))
    splits = image_folder.image_folder(Path("set"), 4)
    assert (len(splits.train), len(splits.val)) == (1, 3)


def test_splits_that_share_no_class_are_refused():
    for path in ("train/cat/images/a.png", "val/images/a.png"):
        save(f"set/{path}", Image.new("L", (4, 4)))
    with pytest.raises(UsageError, match=r"shares no class.*it has images, and that has cat"):
        image_folder.image_folder(Path("set"), 4)


RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def drawing(shade):
    return lambda a: np.dstack([np.full((8, 8, 3), shade), 255 * (a if shade else 1 - a)]).round().astype("u1")


@pytest.mark.parametrize(
    ("suffix", "pixels"),
    [
        ("tif", lambda a: a.astype("f")),
        ("tif", lambda a: (255 * a).astype("f")),
        ("tif", lambda a: (255 * a).round().astype("i4")),
        ("png", lambda a: (4095 * a).round().astype("u2")),
        ("png", drawing(0)),
        ("gif", lambda a: (255 * a).round().astype("u1")),
    ],
)
def test_images_keep_their_picture_and_their_brightness(suffix, pixels):
    for name, gain in (("bright", 1), ("dim", 0.05)):
        save(f"set/val/cat/{name}.{suffix}", Image.fromarray(pixels(RAMP * gain)))
    images = image_folder.image_folder(Path("set"), 8).val.inputs
    np.testing.assert_allclose(images[:, 0], [255 * RAMP, 255 * 0.05 * RAMP], atol=1.01)


def test_a_white_drawing_is_put_on_black_and_values_with_no_scale_are_refused():
    save("set/val/cat/a.png", Image.fromarray(drawing(255)(RAMP)))
    np.testing.assert_allclose(image_folder.image_folder(Path("set"), 8).val.inputs[0, 0], 255 * RAMP, atol=1.01)
    save("set/val/cat/b.tif", Image.fromarray((RAMP - 0.5).astype("f")))
    with pytest.raises(UsageError, match=r"b\.tif.*from -0\.5 to 0\.5"):
        image_folder.image_folder(Path("set"), 8)


def test_skipped_files_are_counted_and_links_followed(caplog):
    save("elsewhere/a.png", Image.new("L", (4, 4)))
    Path("set/val/cat").mkdir(parents=True)
    Path("set/val/cat/more").symlink_to(Path("elsewhere").absolute())
    Path("elsewhere/loop").symlink_to(Path("set/val/cat").absolute())
    for name in ("cat/a.heic", "cat/b.HEIC", "labels.txt"):
        Path("set/val", name).touch()
    assert len(image_folder.image_folder(Path("set"), 4).val) == 1
    assert "Skipped 3 files in set/val: 2 .heic, 1 outside class folders" in caplog.text
