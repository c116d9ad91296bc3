"""From a folder or a table to the list of what to drop: layouts, `keep`, the page and the files."""

import base64
import csv
import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from lightning_geom import BoundaryScan, GeometryWarning
from lightning_geom.experiments.folder_layout import read_layout
from lightning_geom.reporting import load_run
from tests import models as m
from tests.browsing import browser, opened  # noqa: F401  A fixture.
from tests.test_app import train  # noqa: F401  A fixture.
from tests.test_audit import Flawed, blobs, convnet, network, run, spoiled
from tests.test_audit_copies import digits, sentences


def dropped(result):
    rows = zip(*(result.samples[name] for name in ("split", "index", "reason")), strict=True)
    return {(split, index): reason for split, index, reason in rows if reason}


def test_keep_leaves_the_right_copy_of_each_group():
    data = spoiled()
    (x, y), (u, v) = data.values()
    x[1], y[1] = x[260], (y[260] + 1) % 3  # Filed twice, first under a wrong label.
    u[7], v[7] = x[3], blobs()[1][3]  # Its copy in the training data has a wrong label.
    v[8] = (v[8] + 1) % 3
    with pytest.warns(GeometryWarning, match="left out"):
        result = run(data | {"train": Flawed(x, y)})
    reasons = dropped(result)
    assert [reasons.pop(("train", k), None) for k in (10, 250, 11, 251)].count("duplicate") == 2
    assert reasons == {
        **{("train", k): "unreadable" for k in (0, 77, 120)},
        **{("train", k): "wrong label" for k in (1, 3, 30, 90, 150, 200, 280)},
        **{("test", k): "leak" for k in (5, 6)},
    }
    assert result.samples["is_label_error"][308] and result.samples["keep"] == [not r for r in result.samples["reason"]]
    assert result.keep() == {
        split: [k for k in range(size) if (split, k) not in dropped(result)]
        for split, size in (("train", 300), ("test", 120))
    }
    lenient = result.keep(threshold=1)
    assert {3, 30, 260} <= set(lenient["train"]) and 1 not in lenient["train"] and 7 not in lenient["test"]
    with pytest.raises(ValueError, match="from 0 to 1"):
        result.keep(80)


def save(path, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(255, size=(8, 12, 3), dtype=np.uint8)).save(path)


LAYOUTS = {
    "a class called train": ("bus car train", {"images": "bus car train"}),
    "subfolders of classes": ("cat/siamese cat/manx dog/pug dog/collie", {"images": "cat dog"}),
    "one subfolder in each class": ("cat/images dog/images", {"images": "cat dog"}),
    "a holdout": ("holdout/a holdout/b train/a train/b", {"train": "a b", "holdout": "a b"}),
    "other names": ("seg_test/a seg_test/b seg_train/a seg_train/b", {"seg_train": "a b", "seg_test": "a b"}),
    "no telling names": ("2023/a 2023/b 2024/a 2024/b 2024/c", {"2024": "a b c", "2023": "a b"}),
    "no name for training": ("learn/a learn/b test/a test/b test/c", {"learn": "a b", "test": "a b c"}),
    "unlabelled training": ("train/a train/b a_train val/a", {"train": "a b", "val": "a", "a_train": ""}),
    "an unlabelled test": ("test train/a train/b", {"train": "a b", "test": ""}),
    "no labels at all": ("Test Train", {"Train": "", "Test": ""}),
    "loose images": (". train/a train/b", {"train": "a b", ".": ""}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_file_of_a_folder_is_read_or_named(name):
    folders, expected = LAYOUTS[name]
    files = sorted(Path(folder, f"{number}.png").as_posix() for folder in folders.split() for number in range(2))
    for file in files:
        save(Path("root", file))
    Path("root/photo.heic").write_bytes(b"")
    found = read_layout(Path("root"), 8, "auto")
    classes = {
        split: " ".join(sorted({each.classes[label] for label in each.targets if label >= 0}))
        for split, each in found.splits.items()
    }
    assert list(classes.items()) == list(expected.items()) and list(found.skipped) == ["photo.heic"]
    assert sorted(file for each in found.splits.values() for file, _ in each.samples) == files


def test_the_layout_can_be_given():
    for file in ("cat/indoor", "cat/outdoor", "dog/indoor", "dog/outdoor"):
        save(f"root/{file}/0.png")
    assert read_layout(Path("root"), 8, "classes").splits["images"].classes == ["cat", "dog"]


@pytest.fixture
def photos():
    """Digits with 100 in a wrong folder, one that is filed under two classes, and one that leaks into a bare test/."""
    x, y = digits()
    files = [f"train/d{(y[k] + (k % 7 == 0) * (1 + k % 9)) % 10}/{'long name ' * 8}{k}.png" for k in range(700)]
    files += [f"train/d{(y[100] + 1) % 10}/=twice.png", *(f"test/{k}.png" for k in range(20)), "test/leak.png"]
    for file, pixels in zip(files, x[[*range(700), 100, *range(800, 820), 200]], strict=True):
        (path := Path("photos", file)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * pixels.view(8, 8)).byte().numpy()).save(path)
    Path("photos/labels.txt").write_text("")
    return files


@pytest.mark.browser
def test_the_page_leads_from_a_folder_to_the_list(train, browser, photos):  # noqa: F811
    before = {path: path.read_bytes() for path in Path("photos").rglob("*.*")}
    arguments = "experiment=audit data.root=photos model=mnist_cnn init=he model.normalize=imagenet"
    folder = train(arguments, builtin_data=False) / "audit"
    with (folder / "samples.csv").open(newline="", encoding="utf-8") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert set(rows) == set(photos) and "labels.txt" in (folder / "skipped_files.txt").read_text()
    assert rows["test/leak.png"]["duplicate_file"] == photos[200] and rows[photos[100]]["keep"] == "True"
    assert rows[photos[700]]["duplicate_class"] == rows[photos[700]]["suggested_class"] == rows[photos[100]]["class"]
    chances = {file: float(row["label_error_probability"]) for file, row in rows.items() if row["split"] == "train"}
    flags = sum(chance > 0.5 for chance in chances.values())
    assert flags > 24

    def listed(page):
        with page.expect_download() as download:
            page.click(".download")
        return {row["file"]: row["reason"] for row in csv.DictReader(io.StringIO(download.value.path().read_text()))}

    for width in (1280, 380):
        with opened(browser, folder / "report.html", width, is_interactive=False) as page:
            assert re.search("photos.*labels.txt.*model=mnist_cnn.*701 in 'train'", page.inner_text(".subject"))
            headings = page.locator(".band h4").all_inner_texts()
            assert sum(int(re.search(r": (\d+) label", text)[1]) for text in headings) == flags
            assert any("24 of them shown" in text for text in headings) and len(headings) > 1
            assert listed(page) == {file: row["reason"] for file, row in rows.items() if row["keep"] == "False"}
            page.fill(".cleaning input", "0.95")
            expected = {file for file, chance in chances.items() if chance > 0.95} | {photos[700], "test/leak.png"}
            assert set(listed(page)) == expected and f"{len(expected)} files to drop" in page.inner_text(".cleaning")
            assert len(expected) < flags
            twice = page.locator(".pair.flagged", has_text="with different labels")
            assert set(twice.locator(".files li").all_inner_texts()) == {photos[100], photos[700]}
            assert twice.locator(".kept").count() == twice.locator(".dropped").count() == 1
            twice.locator(".enlarge").first.click()
            assert page.locator("#enlarged img").bounding_box()["width"] > 2 * 112
            page.click("#enlarged button")
            assert page.locator(".unflagged .pair").count() > 0 == page.locator(".unflagged .flagged").count()
    assert before == {path: path.read_bytes() for path in Path("photos").rglob("*.*")}


def test_the_labelled_training_copy_stays_in_any_order():
    data = spoiled()
    result = run({"train-unlabelled": data["train"][0][20:24], "test": data["test"], "train": data["train"]})
    reasons = dropped(result)
    assert [reasons["test", 5], reasons["train-unlabelled", 1], reasons["train", 3]] == ["leak", "leak", "wrong label"]
    assert {20, 21} <= set(result.keep()["train"])


def test_the_list_has_no_file_that_a_link_leads_to():
    for number in range(30):
        save(f"root/{'ab'[number % 2]}/real/{number}.png", number % 28)
    Path("root/a/link.png").symlink_to("real/4.png")
    Path("root/b/latest").symlink_to("real")
    result = run(ImageFolder("root", ToTensor()), convnet())
    (drop,) = result.summary.drops
    assert Path(drop.file).name in ("0.png", "28.png") and "share one file" in str(result)
    assert sum(result.samples["shares_file"]) == 32 and len(result.keep()["data"]) == 28


def test_whole_pictures_are_read():
    Path("root/a").mkdir(parents=True)
    for number in range(2):
        picture = Image.new("RGB", (64, 16), "white")
        picture.putpixel((1, 5 * number), (0, 0, 0))
        picture.save(f"root/a/{number}.png")
    first, second = (
        image for image, _ in map(read_layout(Path("root"), 16, "auto").splits["images"].__getitem__, (0, 1))
    )
    assert not first.equal(second)


def truncated():
    Image.effect_noise((64, 64), 50).save(whole := io.BytesIO(), "JPEG")
    return Image.open(io.BytesIO(whole.getvalue()[:1000]))


def saved(image):
    image.save("shown.png")
    return Path("shown.png")


RAMP = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1040
PICTURES = {
    "reversed channels": lambda: np.repeat(RAMP[..., None] // 257, 3, 2).astype(np.uint8)[..., ::-1],
    "16 bits": lambda: Image.fromarray(RAMP),
    "an array of 16 bits": lambda: RAMP,
    "a path": lambda: saved(Image.fromarray(RAMP)),
    "black on nothing": lambda: Image.fromarray(np.dstack([0 * RAMP] * 3 + [255 - RAMP // 257]).astype(np.uint8)),
}


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_from_show_fn_keep_their_content(name):
    sample = run(blobs(), show_fn=lambda *_: PICTURES[name]()).summary.labels[0].sample
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(sample.png))).convert("L"))
    np.testing.assert_allclose(shown, RAMP / 257, atol=2)


def test_a_broken_picture_does_not_lose_the_audit():
    assert "truncated" in run(blobs(), show_fn=lambda *_: truncated()).summary.labels[0].sample.text


@pytest.mark.parametrize("by_scan", [False, True])
def test_no_file_is_overwritten(by_scan):
    names = ("report.html", "samples.csv", "audit.json", "boundary_points.csv")
    Path("out").mkdir()
    for name in names:
        Path("out", name).write_text("mine")
    if by_scan:
        m.make_trainer(BoundaryScan(dirpath="out")).fit(m.Plain(network()), m.loader(blobs(), 100))
    else:
        run(blobs(), dirpath="out")
    assert [Path("out/previous-1", name).read_text() for name in names] == ["mine"] * 4 and load_run("out").audit


@pytest.fixture
def clean_texts(monkeypatch):
    """The example with a tiny model on bytes in the place of MiniLM."""
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "docs/examples")
    import clean_texts

    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=384, hidden_size=24, num_hidden_layers=1, intermediate_size=32)
    for name, given in (("AutoTokenizer", transformers.ByT5Tokenizer()), ("AutoModel", transformers.BertModel(config))):
        monkeypatch.setattr(clean_texts, name, SimpleNamespace(from_pretrained=lambda _, given=given: given))
    yield clean_texts.main
    del sys.modules["clean_texts"]


def write_table(path, rows, encoding="utf-8", **dialect):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return Path(path)


def test_tables_are_cleaned_with_every_cell_as_it_was(clean_texts):
    header = ["Id", "Text ", "Category"]
    rows = [[f"{k:03}", text, "ab"[k % 2]] for k, text in enumerate(["NA", 'say "hi",\nthen go', *sentences(38)])]
    rows[5][2] = ""
    first = write_table("train/data.csv", [header, *rows[:30]], "utf-8-sig")
    second = write_table("test/data.csv", [header, *rows[27:], ["", "", ""]], delimiter=";")
    for _ in range(2):
        clean_texts(first, second, out=Path("out"))
    for name, kept in (("1-data-cleaned.csv", rows[:30]), ("2-data-cleaned-2.csv", rows[30:])):
        with Path("out", name).open(newline="", encoding="utf-8") as file:
            assert list(csv.reader(file)) == [header, *kept]


ROWS = [["text", "category"], ["a fee of £5", "a"], ["hello", "b"]]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([["Report", ""], *ROWS], {}, "one column `text`.*first row"),
        (ROWS, {"encoding": "cp1252"}, "can't decode.*CSV UTF-8"),
        ([ROWS[0], ["hello", "there", "a"], *ROWS[1:]], {}, "line 2"),
        (ROWS[:1], {}, "at least two rows"),
        ([], {}, "CSV UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_by_name(clean_texts, rows, options, cause):
    with pytest.raises(SystemExit, match=f"odd.csv.*{cause}"):
        clean_texts(write_table("in/odd.csv", rows, **options), out=Path("out"))
