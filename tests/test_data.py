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
