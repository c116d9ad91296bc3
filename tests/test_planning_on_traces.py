"""The rules of docs/choices.md, each beside a look-alike, on hand-made traces. No model is run."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn

from lightning_geom.probing.planning.inputs import InputFinder
from lightning_geom.probing.planning.lineage import UNTRACED
from lightning_geom.probing.planning.output_plan import plan_output
from lightning_geom.probing.planning.selection import select_layers
from lightning_geom.probing.planning.specs import SpecBuilder
from lightning_geom.probing.planning.teachers import idle_twins
from lightning_geom.probing.reading.hooks import CallId, Place
from lightning_geom.probing.reading.layer_spec import Layout
from tests.traces import Block, chain, trials_of


def layer():
    return chain(fc=nn.Linear(8, 8), act=nn.ReLU())


def mlp(outputs=4, inputs=8):
    return chain(fc=nn.Linear(inputs, 8), act=nn.ReLU(), out=nn.Linear(8, outputs))


def repeated(count, make):
    return nn.Sequential(*(make() for _ in range(count)))


def forward(run):
    return run.call("", run.x)


def classify(run):
    run.compare(forward(run), run.field(), "classes")


def reconstruct(run):
    run.compare(forward(run), run.x, "numbers")


def regress(run):
    run.compare(forward(run), run.field(8), "numbers")


def output_of(module):
    return Place(CallId(module, 0), "output")


def network(trials):
    """The step's own calls that are measured."""
    return [call.module for call in trials.calls_on_path if call.is_top]


def shown(trials):
    """The names of the layers, and those of the extra blocks."""
    selection = select_layers(trials, (), 0)
    return list(map(trials.name, selection.places)), list(map(trials.name, selection.extra_blocks))


def features(trials, label_width=0):
    return trials.name(select_layers(trials, (), label_width).features)


def score(trials, last_layer):
    """The module and the kind of the score, or why there is none, if `last_layer` is measured."""
    place = output_of(last_layer)
    spec = SpecBuilder(trials, [], torch.device("cpu"), 0).build(last_layer, place, trials.trace.entries[0], None)
    found = plan_output(trials, [replace(spec, input="input")])
    return found if isinstance(found, str) else (found.layer, found.kind)


def test_a_frozen_or_detached_network_is_a_teacher_and_a_trained_one_is_a_tower():
    def both(run):
        run.loss(run.call("a", run.x), run.call("b", run.x))

    def first_detached(run):
        run.loss(run.compute(run.call("a", run.x), gradient=0), run.call("b", run.x))

    assert network(trials_of(both, a=mlp(), b=mlp())) == ["a", "b"]
    assert network(trials_of(both, a=mlp().requires_grad_(False), b=mlp())) == ["b"]
    assert network(trials_of(first_detached, a=mlp(), b=mlp())) == ["b"]


def test_a_detached_network_that_feeds_a_trained_head_is_no_teacher():
    def step(run):
        run.loss(run.call("head", run.compute(run.call("trunk", run.x), gradient=0)))

    trials = trials_of(step, trunk=layer(), head=mlp())
    assert network(trials) == ["trunk", "head"]
    assert not trials.teachers


def test_a_network_that_training_never_runs_is_a_teacher_only_if_it_has_the_shapes_of_a_trained_one():
    trials = trials_of(lambda run: run.loss(run.call("net", run.x)), average=mlp(), net=mlp(), other=mlp(5))
    assert idle_twins(trials.trace, trials.modules) == {"average", "average.fc", "average.act", "average.out"}


def test_the_first_of_two_networks_is_left_out_if_it_gets_noise_and_not_data():
    def step(run, source):
        run.loss(run.call("second", run.call("first", source)), run.call("second", run.x))

    parts = {"first": mlp(8), "second": mlp(1)}
    assert network(trials_of(lambda run: step(run, run.noise(8)), **parts)) == ["second"]
    assert network(trials_of(lambda run: step(run, run.x), **parts))[:2] == ["first", "second"]


def test_of_several_views_the_unchanged_one_is_measured_or_else_the_first():
    def measured_calls(views):
        trials = trials_of(lambda run: run.loss(*(run.call("net", view) for view in views(run))), net=mlp())
        return [call.id.nth for call in trials.calls_on_path if call.is_top]

    assert measured_calls(lambda run: [run.compute(run.x), run.x]) == [1]
    assert measured_calls(lambda run: [run.compute(run.x), run.compute(run.x)]) == [0]


def test_linear_layers_are_shown_only_if_there_is_no_activation():
    assert shown(trials_of(classify, a=layer(), b=mlp())) == (["a.act", "b.act"], [])
    assert shown(trials_of(classify, a=nn.Linear(8, 8), b=nn.Linear(8, 4))) == (["a", "b"], [])


@pytest.mark.parametrize("count", [16, 17, 40])
def test_layers_are_thinned_evenly_to_16(count):
    layers, _ = shown(trials_of(classify, net=repeated(count, layer), head=nn.Linear(8, 4)))
    numbers = [int(name.split(".")[1]) for name in layers]
    gaps = [b - a for a, b in pairwise(numbers)]
    assert (len(numbers), numbers[0], numbers[-1]) == (16, 0, count - 1)
    assert max(gaps) - min(gaps) <= 1


def test_thinning_keeps_features_that_are_not_the_last_layer():
    layers, _ = shown(trials_of(classify, net=repeated(40, layer), head=nn.Linear(8, 4), last=nn.Sigmoid()))
    assert len(layers) == 16
    assert {"net.0.act", "net.39.act"} <= set(layers)


def test_a_block_that_ends_in_its_activation_is_shown_once():
    closed = Block(fc=nn.Linear(8, 8), act=nn.ReLU())
    continued = Block(fc=nn.Linear(8, 8), act=nn.ReLU(), out=nn.Linear(8, 8))
    assert shown(trials_of(classify, a=closed, b=continued, head=nn.Linear(8, 4))) == (["a", "b.act", "b"], [])


@pytest.mark.parametrize("count", [32, 100])
def test_blocks_are_shown_beyond_the_16_layers_and_thinned_to_32(count):
    trials = trials_of(classify, net=repeated(count, lambda: Block(body=layer())), head=nn.Linear(8, 4))
    layers, extra = shown(trials)
    assert len(layers) == 16
    assert not set(layers) & set(extra)
    assert len(extra) <= 32 <= len(layers + extra)


def test_the_halves_of_blocks_give_way_only_if_there_are_too_many_blocks():
    def whole():
        return Block(a=Block(fc=nn.Linear(8, 8)), b=Block(fc=nn.Linear(8, 8)), norm=nn.LayerNorm(8))

    layers, extra = shown(trials_of(forward, net=repeated(10, whole)))
    assert len(layers + extra) == 30
    layers, extra = shown(trials_of(forward, net=repeated(11, whole)))
    assert set(extra) == {f"net.{number}" for number in range(11)} - set(layers)


def test_the_features_of_a_classifier_are_what_its_head_reads_whatever_its_parts_are_named():
    parts = {"encoder": mlp(2), "decoder": mlp(8, inputs=2)}
    assert features(trials_of(classify, **parts)) == "decoder.act"
    assert features(trials_of(regress, **parts)) == "encoder"


def test_the_features_are_the_narrowest_tensor_only_if_the_loss_compares_with_the_input():
    parts = {"down": mlp(2), "up": mlp(8, inputs=2)}
    assert features(trials_of(reconstruct, **parts)) == "down"
    assert features(trials_of(regress, **parts)) == "up.act"


def test_the_features_of_a_sampled_code_are_its_mean():
    def step(run):
        hidden = run.call("down", run.x)
        code = run.compute(run.call("centre", hidden), run.call("spread", hidden), run.noise(2))
        run.compare(run.call("up", code), run.x, "numbers")

    trials = trials_of(step, down=layer(), centre=nn.Linear(8, 2), spread=nn.Linear(8, 2), up=mlp(8, inputs=2))
    assert features(trials) == "centre"


def test_a_closing_perceptron_is_a_projection_head_if_it_gets_views_or_is_named_so_and_predicts_no_labels():
    def views(run):
        run.loss(forward(run), run.call("", run.compute(run.x)))

    assert features(trials_of(views, trunk=layer(), top=mlp())) == "trunk.act"
    assert features(trials_of(forward, trunk=layer(), top=mlp())) == "top.act"
    assert features(trials_of(forward, trunk=layer(), projector=mlp())) == "trunk.act"
    assert features(trials_of(classify, trunk=layer(), projector=mlp())) == "projector.act"
    assert features(trials_of(regress, trunk=layer(), projector=mlp(8))) == "projector.act"


def test_the_output_of_a_backbone_is_the_features_unless_it_is_a_prediction():
    assert features(trials_of(classify, backbone=mlp(4))) == "backbone.act"
    assert features(trials_of(lambda run: run.loss(forward(run)), backbone=mlp(4)), label_width=4) == "backbone"
    # With no loss to tell, the output is a prediction if it is as wide as the labels call for.
    assert features(trials_of(forward, backbone=mlp(4)), label_width=4) == "backbone.act"
    assert features(trials_of(forward, backbone=mlp(64)), label_width=4) == "backbone"


def rows(describe):
    """Where the samples are found in a tensor. `describe` gives its facts for a number of samples."""
    trials = trials_of(lambda run: run.call("net", run.compute(run.x, **describe(run.count))), net=layer())
    return trials.rows(output_of("net"))


def test_samples_are_on_the_axis_that_grows_with_the_batch_even_if_the_other_is_as_long():
    assert rows(lambda n: {"shape": (n, 3, 8)}).layout == Layout("axis", 0)
    assert rows(lambda n: {"shape": (3, n, 8), "axis": 1}).layout == Layout("axis", 1)


def test_what_moves_with_a_sample_tells_layouts_of_the_same_shape_apart():
    assert rows(lambda n: {"shape": (n, n, 8), "axis": 1}).layout == Layout("axis", 1)
    assert rows(lambda n: {"shape": (2 * n, 8), "owners": sorted([*range(n)] * 2)}).layout == Layout("folded")
    assert rows(lambda n: {"shape": (2 * n, 8), "owners": [*range(n)] * 2}).layout == Layout("interleaved")


def test_rows_that_move_with_other_samples_are_read_but_a_tensor_without_a_row_for_each_is_not():
    assert not rows(lambda n: {}).mixes_samples
    shifted = rows(lambda n: {"owners": [*range(1, n), 0]})
    assert (shifted.layout, shifted.mixes_samples) == (Layout("axis"), True)
    assert rows(lambda n: {"shape": (6, 8), "owners": [0] * 6}).layout is None


def test_a_layer_is_compared_with_the_first_input_that_reaches_it():
    def step(run):
        first, second = run.call("a", run.x), run.call("b", run.field(8))
        run.call("fusion", run.compute(second, first))

    trials = trials_of(step, a=layer(), b=layer(), fusion=mlp())
    found = [trials.name(InputFinder(trials).input_of(output_of(name))) for name in ("a.act", "b.act", "fusion.act")]
    assert found == ["a.input", "b.input", "a.input"]


def test_a_layer_after_numpy_has_an_input_only_if_the_network_has_just_one():
    def input_of_head(second_input):
        def step(run):
            joined = run.compute(run.call("a", run.x), run.call("b", second_input(run)))
            run.call("head", run.compute(joined, lineage=UNTRACED))

        return InputFinder(trials_of(step, a=layer(), b=layer(), head=mlp())).input_of(output_of("head.act"))

    assert input_of_head(lambda run: run.x) == Place(CallId("a", 0), "input")
    assert input_of_head(lambda run: run.field(8)) is None


def test_the_score_is_that_of_the_deepest_head_and_not_of_an_auxiliary_one():
    def step(run):
        hidden, labels = run.call("trunk", run.x), run.field()
        for head in ("before", "main", "after"):
            run.compare(run.call(head, hidden), labels, "classes")

    trials = trials_of(step, trunk=layer(), before=nn.Linear(8, 4), main=mlp(), after=nn.Linear(8, 4))
    assert score(trials, "main.act") == ("main.out", "classes")


def test_a_loss_that_compares_with_the_input_gives_no_score():
    assert score(trials_of(regress, net=mlp(8)), "net.act") == ("net.out", "numbers")
    assert "what the model is given" in score(trials_of(reconstruct, net=mlp(8)), "net.act")


def test_one_binary_label_gives_a_score_and_several_do_not():
    def with_labels(count):
        return trials_of(lambda run: run.compare(forward(run), run.field(count), "binary"), net=mlp(count))

    assert score(with_labels(1), "net.act") == ("net.out", "binary")
    assert "several binary labels" in score(with_labels(2), "net.act")


def test_an_output_that_is_too_large_or_too_far_from_the_layers_gives_no_score():
    assert score(trials_of(classify, net=mlp(65_536)), "net.act") == ("net.out", "classes")
    assert "too large" in score(trials_of(classify, net=mlp(65_537)), "net.act")
    ten_deep = trials_of(classify, net=repeated(9, layer), head=nn.Linear(8, 4))
    assert score(ten_deep, "net.4.act") == ("head", "classes")
    assert "long after" in score(ten_deep, "net.3.act")


def test_with_no_loss_the_last_output_is_scored_if_it_is_one_vector_for_each_sample():
    assert score(trials_of(forward, net=mlp()), "net.act") == ("net.out", "free")
    sequences = trials_of(lambda run: run.call("", run.field(5, 8)), net=mlp())
    assert "not one vector" in score(sequences, "net.act")
