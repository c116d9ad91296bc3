"""The report claims only what is true, explains its values, leads to its samples and behaves as a page. In Chromium."""

from dataclasses import replace
from urllib.parse import urlparse

import numpy as np
import pytest
import torch

from lightning_geom import GeometryMonitor, measure
from lightning_geom.experiments.models import cifar_cnn, mlp
from lightning_geom.reporting import Run, figures, load_run, write_report
from lightning_geom.reporting.noise import fixed_level, standard_error
from tests import models as m
from tests.browsing import browser, dots, opened, place, readouts  # noqa: F401
from tests.frameworks import perceptron
from tests.models import blobs

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.filterwarnings("ignore:.*Dead layer")]

PHONE = {"width": 390, "has_touch": True, "is_mobile": True}
SIZES = pytest.mark.parametrize("size", [{}, PHONE], ids=["laptop", "phone"])
CLASSES = ["ant", "bee", "cat", "dog"]


class Model(m.Plain):
    def __init__(self, dies_at=None):
        super().__init__(perceptron())
        self.dies_at = dies_at

    def on_train_batch_start(self, *_):
        if self.global_step == self.dies_at:
            self.net[2].bias.data -= 1000

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(folder, model=None, train=None, validation=None, epochs=4, **options):
    torch.manual_seed(0)
    callback = GeometryMonitor(dirpath=folder, report=False, class_names=CLASSES, **options)
    loaders = m.loader(train or blobs(), 32, shuffle=True), m.loader(validation or blobs(1), 32)
    m.make_trainer(callback, max_epochs=epochs).fit(model or Model(), *loaders)
    return load_run(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("run"), name="sound", random_baseline=True, show_samples=True)


@pytest.fixture(scope="module")
def dead(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("dead"), Model(dies_at=20), name="dead")


def with_accuracies(run, name, accuracies):
    history = [replace(s, output=s.output | {"accuracy": v}) for s, v in zip(run.history, accuracies, strict=True)]
    return replace(run, name=name, history=history)


def is_in_view(page, selector):
    """Whether all of it is in the window, and not behind the controls."""
    page.evaluate("async () => { await allDrawn(); await nextFrame(); }")
    box, controls = page.locator(selector).bounding_box(), page.locator("#controls").bounding_box()
    return controls["y"] + controls["height"] - 1 <= box["y"] and box["y"] + box["height"] <= 801


def test_runs_on_different_data_have_no_winner(browser, run):
    photos = measure(cifar_cnn((3, 32, 32), 4), (torch.randn(256, 3, 32, 32), blobs()[1]))
    x, y = blobs(1)
    shifted, another_draw = (measure(Model(), data) for data in ((x + 5, y), blobs(2)))
    for other in (photos, shifted):
        write_report(run, Run("other", [other]), path="page.html")
        with opened(browser, "page.html") as page:
            assert "other data" in page.inner_text(".verdict") and "none is called the best" in page.inner_text(
                ".verdict"
            )
            assert page.locator(".best, .pairing").count() == 0
    write_report(run, Run("another draw", [another_draw]), Run("photos", [photos]), path="page.html")
    with opened(browser, "page.html") as page:
        assert page.inner_text(".verdict").startswith(
            "1sound has the best accuracy, by more than the noise. That leaves out 3photos"
        )


def test_a_tie_names_no_winner_and_curves_differ_from_where_they_first_do(browser, run):
    early, late = [0.25, 0.9, 0.9, 0.9, 0.9], [0.25, 0.3, 0.9, 0.75, 0.9]
    write_report(with_accuracies(run, "a", early), with_accuracies(run, "b", late), path="page.html")
    with opened(browser, "page.html") as page:
        assert page.inner_text(".verdict") == "1a and 2b have the same accuracy." and page.locator(".best").count() == 0
        assert "first differs at step 8, and most at step 8: 0.30 against 0.90." in page.inner_text(".pairing summary")


def test_a_training_probe_is_no_rival_and_has_the_size_of_the_main_one(browser):
    (x, y), validation = blobs(0, 200), blobs(1, 128)
    noisy = x, y.where(torch.arange(200) % 5 < 2, y[torch.randperm(200, generator=torch.Generator().manual_seed(0))])
    run = fit("run", train=noisy, validation=validation, epochs=1, extra_probes={"train": "train", "train-2": noisy})
    assert [probe.history[-1].samples for probe in run.probes.values()] == [128, 200]
    write_report(run, path="page.html")
    with opened(browser, "page.html") as page:
        equal, unequal = page.locator(".probes").all_inner_texts()
        own, other = (each.history[0].scalars["input"]["knn_accuracy"] for each in (run.probes["train"], run))
        assert equal.startswith(
            "With 128 samples each, the training probe 'train' and the validation data first part at input, by step 0"
        )
        assert f"{own:.2f} against {other:.2f}" in equal and "Size alone" in unequal
        assert page.locator(".best").count() == 0 and "probe train-2 (200 samples)" in page.inner_text("#runs")


def test_the_first_screen_of_a_run_that_died(browser, dead):
    write_report(dead, path="page.html")
    with opened(browser, "page.html") as page:
        best = max(snapshot.output["accuracy"] for snapshot in dead.history)
        assert best > 0.8 and f"to {best:.2f} by step 16 and fell to 0.25" in page.inner_text("#verdict")
        assert page.inner_text("[data-quantity=dead_units] .remark").endswith("That is a fault.")
        assert "every sample has the same output at net.3" in page.inner_text("[data-quantity=boundary_margin_lift]")


@SIZES
def test_the_papers_quantities_come_first_and_each_card_has_its_reference(browser, run, size):
    write_report(run, path="page.html")
    with opened(browser, "page.html", **size) as page:
        cards = page.locator("#overview section").all()
        names = [card.get_attribute("data-quantity") for card in cards]
        assert names[:4] == ["angle_ratio", "boundary_margin_lift", "mean_width_normalized", "accuracy"]
        for card in cards:
            assert card.locator("svg .level").count() == card.locator(".levels span").count() > 0
            assert ", against " in card.locator(".remark").inner_text()
        now, random = (each.scalars["net.3"]["angle_ratio"] for each in (run.history[-1], run.baseline))
        assert (
            cards[0]
            .locator(".remark")
            .inner_text()
            .startswith(
                f"Angles between samples are {now:.2f} times what they were at the input, against {random:.2f} in a"
            )
        )
        assert abs(now - random) < 2 * now / 16 and "So angles are as wide as in a random" in cards[0].inner_text()
        values = run.history[-1].scalars["net.3"]
        within, between = values["angle_ratio_intra"], values["angle_ratio_inter"]
        assert (
            f"Within a class the ratio is {within:#.2g}, and between classes {between:#.2g}." in cards[0].inner_text()
        )
        assert cards[1].inner_text().endswith("So classes stand out more than in a random network.")
        assert f"is {values['boundary_margin']:#.2g}, where 1 would be" in cards[1].inner_text()
        assert f"labels give {values['boundary_margin_control']:#.2g}, so" in cards[1].inner_text()
        assert all(card.locator("svg .band").count() == 1 for card in cards[:3])
        ratios = [values[f"farthest_intra_euclidean_ratio{end}"] for end in ("", "_control")]
        assert page.inner_text("#boundary-values").endswith("the farthest at {:.2f}, against {:.2f}.".format(*ratios))
        assert "against 25% for a constant guess" in cards[3].inner_text()


def test_the_mean_width_is_held_against_that_of_noise(run):
    noise = torch.randn(256, 512, dtype=torch.float64)
    noise -= noise.mean(0)
    along_a_direction = torch.randn(4000, 512, dtype=torch.float64) @ noise.T
    width = (along_a_direction.amax(1) - along_a_direction.amin(1)).mean() / noise.square().sum(1).mean().sqrt()
    assert fixed_level("mean_width_normalized", run.history[-1]).value == pytest.approx(float(width), rel=0.01)


def test_the_still_histograms_have_three_curves_in_each_of_four_panels(run):
    panels = figures(run)["boundary_histograms"].axes
    assert [len(panel.lines) - 1 for panel in panels] == [3] * 4


@SIZES
def test_the_maps_open_with_equal_scales(browser, run, size):
    write_report(run, path="page.html")
    with opened(browser, "page.html", **size) as page:
        for chart in ("map-start", "map-latest"):
            origin, corner = place(page, chart, 0, 0), place(page, chart, 1000, 1000)
            assert corner["x"] - origin["x"] == pytest.approx(origin["y"] - corner["y"], rel=0.03)


def test_the_slider_leaves_the_layer_of_the_charts_that_do_not_follow_it(browser, run):
    shares = [(0.5, 0.1)] * 4 + [(0.1, 0.5)]
    history = [
        replace(
            s,
            scalars=s.scalars
            | {name: s.scalars[name] | {"dead_units": v} for name, v in zip(("net.1", "net.3"), pair, strict=True)},
        )
        for s, pair in zip(run.history, shares, strict=True)
    ]
    write_report(replace(run, history=history), path="page.html")
    with opened(browser, "page.html") as page:
        page.click("[data-quantity=dead_units]")
        page.press("#slider", "ArrowLeft")
        assert page.inner_text("#values").startswith("net.1 at step 24")
        assert {*page.locator(".layer-name, #map-layer").all_inner_texts()} == {"at net.3"}


@SIZES
def test_the_way_from_a_sample_to_its_point_and_back(browser, run, size):
    write_report(run, path="page.html")
    last = run.history[-1]
    row = int(np.argmin(last.by_sample["margins"]))
    x, y = (1000 * last.maps["net.3"][row, :2].astype(float)).round()
    with opened(browser, "page.html", **size) as page:
        page.click("#mistakes-line button")
        card = page.locator(".hardest .card").first
        assert card.locator("q").inner_text().startswith(f"{blobs(1)[0][row, 0]:.3g} ")
        card.click()
        drawn = page.evaluate("charts.get($('map-latest')).dots.data")
        assert (drawn["x"][-1], drawn["y"][-1], drawn["fill_alpha"][-1]) == (x, y, 0) and is_in_view(
            page, "#map-latest"
        )
        assert f"Circled: index {row}: {CLASSES[row % 4]}, taken for" in page.inner_text("#sample")
        page.go_back()
        page.wait_for_selector("#sample", state="hidden")

        (page.tap if size else page.click)("#map-latest", position=place(page, "map-latest", x, y))
        page.click("#sample button")
        assert card.get_attribute("aria-current") == "true" and is_in_view(page, f".hardest [data-row='{row}']")

        pair = page.locator(".mistakes .confused button").first
        names = pair.inner_text().split(" and ")
        pair.click()
        assert page.locator("#classes [aria-pressed=true]").all_inner_texts() == names
        assert len(dots(page, "map-latest")["x"]) == 128
        both = {str(CLASSES.index(name)) for name in names}
        confused = sum({a, b} == both for a, b in zip(last.colours, last.by_sample["predicted"], strict=True))
        assert page.evaluate("charts.get($('map-latest')).dots.data.marker").count("diamond") == confused > 0
        page.click("#to-mistakes")
        assert is_in_view(page, ".mistakes .confused")
        page.click("#all-classes")
        assert len(dots(page, "map-latest")["x"]) == 256 and page.is_hidden("#filtered")


@SIZES
@pytest.mark.parametrize("link", ["#findings button", "[data-quantity=outlier_ratio]"])
def test_a_link_lands_on_its_curve_and_back_returns(browser, dead, size, link):
    write_report(dead, path="page.html")
    with opened(browser, "page.html", **size) as page:
        page.locator(link).scroll_into_view_if_needed()
        before = page.evaluate("scrollY")
        page.click(link)
        assert is_in_view(page, "#time") and page.input_value("#quantity") != "knn_accuracy"
        assert is_in_view(page, "#explanation")
        view = urlparse(page.url).fragment
        page.go_back()
        page.wait_for_function("y => scrollY === y && $('quantity').value === 'knn_accuracy'", arg=before)
    with opened(browser, "page.html", view=f"#{view}", **size) as page:
        assert is_in_view(page, "#time")


def test_a_link_that_is_copied_further_down_opens_there(browser, run):
    write_report(run, path="page.html")
    with opened(browser, "page.html") as page:
        page.evaluate("$('histogram-section').scrollIntoView()")
        page.wait_for_url("**/*at=histogram-section")
        view = urlparse(page.url).fragment
    with opened(browser, "page.html", view=f"#{view}") as page:
        assert is_in_view(page, "#histogram-0")


def test_the_key_shows_three_long_names_on_a_phone(browser, run):
    write_report(
        *(replace(run, name=f"cifar_cnn-cifar10-he-optimizer.weight_decay={k}") for k in range(3)), path="page.html"
    )
    with opened(browser, "page.html", **PHONE) as page:
        assert page.evaluate("$('runs').scrollHeight <= $('runs').clientHeight")


def test_layers_that_share_a_name_are_not_one_and_captions_say_whose_they_are(browser):
    data = torch.randn(48, 3, 32, 32), torch.arange(48) % 3
    shallow, deep = (
        measure(mlp((3, 32, 32), 3, [16, 16]), data),
        replace(measure(cifar_cnn((3, 32, 32), 3), data), step=7),
    )
    write_report(Run("mlp", [shallow]), Run("cnn", [deep]), path="page.html")

    def caption(chart):
        return page.inner_text(f"section.chart:has(#{chart}) .shows")

    with opened(browser, "page.html", view="#quantity=rms") as page:
        assert (
            caption("time") == "At relu2 in run 1; relu4 in run 2"
            and caption("depth") == "At step 0 in run 1; step 7 in run 2"
        )
        assert caption("angles") == "At relu2 in run 1; relu4 in run 2. Solid: step 0 in run 1; step 7 in run 2."
        page.select_option(
            "#layer", page.locator("#layer optgroup[label='2: cnn'] [title=relu1]").get_attribute("value")
        )
        assert (caption("time"), caption("map-latest")) == ("At relu1 in run 2", "At relu1 of cnn")
        assert readouts(page) == pytest.approx([deep.scalars["relu1"]["rms"]], 1e-5)
        page.reload()
        page.wait_for_selector("body[data-ready]")
        assert caption("time") == "At relu1 in run 2" and "This layer is of one architecture" in page.inner_text(
            "#limits"
        )
        assert page.locator("#map-run option:disabled").all_inner_texts() == ["mlp (no map of this layer)"]


def test_a_control_that_cannot_act_says_why(browser):
    snapshot = measure(m.mlp(), m.vectors())
    for row in snapshot.scalars.values():
        row["dead_units"] = 0
    write_report(snapshot, path="page.html")
    with opened(browser, "page.html", view="#quantity=dead_units") as page:
        assert "only one measurement" in page.inner_text("#limits") and "no value is above zero" in page.inner_text(
            "#limits"
        )
        page.select_option("#quantity", "the model's accuracy")
        assert page.is_disabled("#all-layers") and "A score belongs to no layer" in page.inner_text("#limits")


def test_a_sample_stays_with_its_run_when_a_link_shows_the_map_of_another(browser, run, dead):
    write_report(run, dead, path="page.html")
    with opened(browser, "page.html") as page:
        page.locator(".hardest .card").first.click()
        circled = page.inner_text("#sample")
        page.click("#findings button")
        assert page.input_value("#map-run") == "1" and page.is_hidden("#sample") and "point=" not in page.url
        page.go_back()
        page.wait_for_selector("#sample")
        assert page.inner_text("#sample") == circled


@SIZES
def test_a_link_undoes_a_zoom_and_picking_a_point_does_not_move_the_map(browser, run, size):
    write_report(run, path="page.html")
    ranges = "['x_range', 'y_range'].map(name => charts.get($('map-latest')).figure[name]).map(r => [r.start, r.end])"
    with opened(browser, "page.html", **size) as page:
        whole, top = page.evaluate(ranges), page.evaluate("$('map-latest').getBoundingClientRect().top + scrollY")
        page.evaluate("charts.get($('map-latest')).figure.x_range.setv({ start: 5000, end: 6000 })")
        page.locator(".hardest .card").first.click()
        assert page.evaluate(ranges) == whole and page.is_visible("#sample")
        assert page.evaluate("$('map-latest').getBoundingClientRect().top + scrollY") == pytest.approx(top, abs=1)
        page.click("[data-quantity=outlier_ratio]")
        page.locator(".mistakes .confused button").first.click()
        assert page.inner_text("#map-layer") == "at net.3" and "each=largest" not in page.url


@SIZES
def test_a_confused_pair_shows_its_own_mistakes(browser, run, size):
    write_report(run, path="page.html")
    last = run.history[-1]
    with opened(browser, "page.html", **size) as page:
        pair = page.locator(".confused > li").last
        names = pair.locator(".link").inner_text().split(" and ")
        both = {str(CLASSES.index(name)) for name in names}
        rows = [
            k
            for k, found in enumerate(zip(last.colours, last.by_sample["predicted"], strict=True))
            if set(found) == both
        ]
        rows = sorted(rows, key=last.by_sample["margins"].__getitem__)[:4]
        pair.locator("summary").click()
        shown = [text.split()[0] for text in pair.locator(".card q").all_inner_texts()]
        assert rows and shown == [f"{blobs(1)[0][row, 0]:.3g}" for row in rows]
        pair.locator(".card").last.click()
        assert f"Circled: index {rows[-1]}:" in page.inner_text("#sample")
        assert page.locator("#classes [aria-pressed=true]").all_inner_texts() == names
        pair.locator("summary").click()
        page.click("#sample button")
        assert is_in_view(page, f".mistakes [aria-current=true][data-row='{rows[-1]}']")


def test_the_papers_quantities_keep_their_bands_and_its_claim_gets_this_runs_numbers(browser, run):
    write_report(run, path="page.html")
    with opened(browser, "page.html") as page:
        for quantity in ("angle_ratio", "boundary_margin_lift", "mean_width_normalized"):
            page.click(f"[data-quantity={quantity}]")
            value = run.history[0].scalars["net.3"][quantity]
            (band,) = page.evaluate("charts.get($('time')).bands.data.y")
            error = standard_error(quantity, value, 256)
            assert (band[0], band[-1]) == pytest.approx((value + 2 * error, value - 2 * error), rel=1e-5)
        text = page.inner_text("#boundary-change")
        assert text.startswith("From a random network")
        for words, quantity in {
            "the closest went": "closest_inter_euclidean_ratio",
            "pairs across classes": "euclidean_ratio_inter",
            "The farthest went": "farthest_intra_euclidean_ratio",
            "pairs from one class": "euclidean_ratio_intra",
        }.items():
            before, after = (each.scalars["net.3"][quantity] for each in (run.baseline, run.history[-1]))
            assert f"{words} from {before:.2f} to {after:.2f}" in text
        page.select_option("#comparison", "angle_ratio")
        assert "paper expects" in text and "paper expects" not in page.inner_text("#boundary-change")


@pytest.mark.parametrize("probe", ["", "other"])
def test_boundary_points_are_compared_with_the_start_only_on_the_same_samples(browser, run, probe):
    first = replace(run.history[0], probe=probe or run.history[0].probe)
    write_report(replace(run, baseline=None, history=[first, *run.history[1:]]), path="page.html")
    with opened(browser, "page.html") as page:
        assert page.inner_text("#boundary-change").startswith("From step 0 to step 32") == (not probe)


def test_each_check_says_what_it_looks_for(browser, run):
    write_report(replace(run, checks=run.checks | {"of_a_later_version": ""}), path="page.html")
    with opened(browser, "page.html") as page:
        page.click(".checks summary")
        listed = page.locator(".checks li").all_inner_texts()
        assert len(listed) == len(run.checks) + 1 and "of_a_later_version" in listed
        assert "scale: activations that explode or vanish." in listed


def test_a_point_without_a_card_says_why(browser, run):
    write_report(run, path="page.html")
    last = run.history[-1]
    x, y = (1000 * last.maps["net.3"][np.argmax(last.by_sample["margins"]), :2].astype(float)).round()
    with opened(browser, "page.html") as page:
        page.click("#map-latest", position=place(page, "map-latest", x, y))
        assert page.inner_text("#sample").endswith("Only the worst mistakes have a card below.")


def test_without_dead_units_no_layer_is_said_to_have_the_most(browser):
    write_report(measure(perceptron()[:1], blobs(), layers=["0"]), path="page.html")
    with opened(browser, "page.html") as page:
        assert page.inner_text("[data-quantity=dead_units] .remark").startswith("No measured layer has")


def test_constant_targets_are_not_blamed_on_the_model(browser):
    torch.manual_seed(0)
    data, loss = (blobs()[0], torch.full((256, 1), 2.5)), torch.nn.MSELoss()
    snapshot = measure(perceptron(outputs=1), data, forward_fn=lambda net, batch: loss(net(batch[0]), batch[1]))
    write_report(snapshot, path="page.html")
    with opened(browser, "page.html") as page:
        for quantity in ("r2", "knn_r2", "linear_r2"):
            assert "since the targets do not vary" in page.inner_text(f"[data-quantity={quantity}] .remark")


@pytest.mark.filterwarnings("ignore:NaN or infinite activations")
@pytest.mark.parametrize(("weight", "cause"), [(torch.nan, "the model gives NaN"), (0, "the same output")])
def test_a_missing_value_gets_its_true_cause_or_none(browser, weight, cause):
    net = perceptron()
    net[2].weight.data.fill_(weight)
    remarks = []
    for metrics in (["default"], ["euclidean_distortion"]):
        write_report(measure(net, blobs(), metrics=metrics), path="page.html")
        with opened(browser, "page.html") as page:
            remarks.append(page.inner_text("[data-quantity=euclidean_distortion] .remark"))
    assert cause in remarks[0]
    assert "since" not in remarks[1] and 'add "default" to' in remarks[1]


@pytest.mark.parametrize("width", [8, 150_528])
def test_inputs_that_all_point_one_way_have_no_ratio_of_angles(browser, width):
    torch.manual_seed(0)
    greys = torch.rand(40, 1).expand(-1, width)  # The wide ones are sketched.
    model = torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    write_report(measure(model, (greys, torch.arange(40) % 2)), path="page.html")
    with opened(browser, "page.html") as page:
        assert "since the samples all point one way" in page.inner_text("[data-quantity=angle_ratio] .remark")
        assert page.inner_text("#quantity [value=angle_ratio]") == "Angle ratio (angle_ratio)"


@pytest.mark.parametrize("words", ["a few clusters", "no sign of", "lie far out"])
def test_the_card_of_the_mean_width_tells_clusters_from_noise_and_from_outliers(browser, words):
    torch.manual_seed(0)
    rows = torch.randn(256, 8)
    if words == "a few clusters":
        rows += 30 * torch.eye(8)[torch.arange(256) % 4]
    elif words == "lie far out":
        rows[:2] *= 30
    write_report(measure(torch.nn.Sequential(torch.nn.Identity()), rows, layers="0"), path="page.html")
    with opened(browser, "page.html") as page:
        remark = page.inner_text("[data-quantity=mean_width_normalized] .remark")
        assert words in remark and "for 256 points of Gaussian noise" in remark


def test_the_first_screen_names_what_was_not_checked_and_the_charts_their_reference(browser, run):
    write_report(run, path="page.html")
    with opened(browser, "page.html") as page:
        summary = page.inner_text(".checks summary")
        assert "Not checked: " in summary and "overfitting" in summary and "sees_future" not in summary
        assert 'extra_probes={"train": "train"}' in page.locator(".checks code").all_text_contents()
        assert (page.inner_text("#reference"), page.inner_text("#relus")) == ("the input", "2 random ReLU layers")
    write_report(measure(perceptron(), blobs(), reference="previous"), path="page.html")
    with opened(browser, "page.html") as page:
        assert (page.inner_text("#reference"), page.inner_text("#relus")) == ("1", "1 random ReLU layer")
