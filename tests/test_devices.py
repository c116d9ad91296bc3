"""What a CUDA or MPS device demands beyond a CPU, checked on a pretended one."""

import ast
import time
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader, TensorDataset

import lightning_geom
from lightning_geom import GeometryMonitor, GeometryWarning, Tracker, measure, theory
from lightning_geom.runtime import devices as clock
from tests import models as m
from tests.models import loader, make_trainer, monitor, steps, vectors
from tests.pretended import pretended
from tests.reference import assert_same_scalars
from tests.released_runs import padded_texts

both_kinds = pytest.mark.parametrize("kind", ["cuda", "mps"])


def fit(kind, model, data, *callbacks, **options):
    trainer = make_trainer(*callbacks, accelerator=kind, devices=1, num_sanity_val_steps=0, **options)
    try:
        trainer.fit(model, *data)
    finally:
        torch.use_deterministic_algorithms(False)
    return [parameter.tolist() for parameter in model.parameters()]


def seeded(make):
    torch.manual_seed(0)
    return make()


@pytest.mark.slow
@both_kinds
def test_padded_texts_give_the_numbers_of_a_cpu_under_deterministic_algorithms(kind):
    expected = Tracker(seeded(m.Transformer), padded_texts()).measure()
    with pretended(kind):
        fit(kind, seeded(m.Transformer), [padded_texts()] * 2, callback := monitor(), deterministic=True)
    assert steps(callback) == [0, 4, 8]
    assert_same_scalars(callback.history[0], expected, 1e-3)


def test_the_theory_takes_tensors_on_mps():
    with pretended("mps"):
        found = theory.relu_angle(torch.tensor([torch.pi], device="mps"))
        assert found.is_mps and float(found) == pytest.approx(torch.pi / 2)


LOSSES = {
    "cross entropy": F.cross_entropy,
    "smoothed": lambda scores, y: F.cross_entropy(scores, y, torch.ones_like(scores[0]), label_smoothing=0.1),
    "margin": F.multi_margin_loss,
    "gather": lambda scores, y: -scores.log_softmax(1).gather(1, y[:, None]).mean(),
    "subscript": lambda scores, y: -scores.log_softmax(1)[torch.arange(len(y)), y].mean(),
    "one-hot": lambda scores, y: (scores - F.one_hot(y, 3)).square().mean(),
    "class weights": lambda scores, y: (scores.new_ones(3)[y] * scores.square().sum(1)).mean(),
    "index_select": lambda scores, y: scores.index_select(1, y).square().mean(),
    "binary": lambda scores, y: F.binary_cross_entropy(scores[:, 0].sigmoid(), y / 2),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_labels_that_do_not_fit_the_head_are_measured_and_fail_no_assert(loss):
    class Model(m.Plain):
        def loss(self, batch):
            return LOSSES[loss](self.net(batch[0]), batch[1])

    other_task = vectors()[0], vectors()[1] + 5
    expected = Tracker(seeded(m.Plain), other_task).measure()
    with pretended("cuda"):
        fit("cuda", seeded(Model), [loader()], callback := monitor(extra_probes={"other": other_task}))
    assert steps(callback.probes["other"]) == [0, 4, 8]
    found = callback.probes["other"].history[0].scalars["net.relu2"]
    assert found["knn_accuracy"] == pytest.approx(expected.scalars["net.relu2"]["knn_accuracy"], abs=0.05)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_an_unknown_token_late_in_the_probe_is_an_error_and_no_assert(table):
    ids = torch.randint(1, 20, (48, 5))
    ids[-1, -1] = 20
    with pretended("cuda"), pytest.raises(ValueError, match="index 20 is out of range for a size of 20"):
        measure(nn.Sequential(table(20, 8), nn.Linear(8, 8), nn.Tanh()).cuda(), ids)


def test_whole_numbers_that_are_stored_as_floats_stay_among_those_given():
    seen = set()
    record = m.spy(seen.update)

    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.net = nn.Embedding(4, 8), m.mlp()

        def forward(self, x):
            record(x[:, 0].tolist())
            return self.net(x + self.table(x[:, 0].long() - 100))

    x = vectors()[0]
    x[:, 0] = 100 + torch.arange(48) % 4
    measure(Tabular(), x, layers="net.relu2")
    assert seen == {100, 101, 102, 103}


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x, lengths):
        return self.head(self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0])


def sequences():
    lengths, x = 2 + torch.arange(48) % 5, torch.randn(48, 6, 4, generator=torch.Generator().manual_seed(1))
    return x * (torch.arange(6) < lengths[:, None])[..., None], lengths, torch.arange(48) % 3


@both_kinds
@pytest.mark.parametrize("options", [{}, {"forward_fn": lambda net, batch: net(*batch[:2])}])
def test_a_tracker_leaves_lengths_on_the_host(kind, options):
    net = Packed()
    expected = measure(net, sequences(), **options)
    with pretended(kind):
        assert_same_scalars(measure(net.to(kind), sequences(), **options), expected, 1e-3)


def test_what_a_transfer_hook_keeps_on_the_host_stays_there_in_copied_batches():
    class Model(m.NoForward):
        def transfer_batch_to_device(self, batch, device, _):
            return batch[0].to(device), batch[1], batch[2].to(device)

        def loss(self, batch):
            return F.cross_entropy(self.net(*batch[:2]), batch[2])

    def stream():
        found = m.Stream()
        found.samples = list(zip(*sequences(), strict=True))
        return loader(found)

    with pretended("cuda"):
        trainer = make_trainer(monitor(), accelerator="cuda", devices=1, max_epochs=1)
        trainer.fit(Model(Packed()), stream())
        trainer.save_checkpoint("first.ckpt")
        trainer = make_trainer(callback := monitor(), accelerator="cuda", devices=1)
        trainer.fit(Model(Packed()), stream(), ckpt_path="first.ckpt")
    assert steps(callback) == [0, 4, 8]


class Reseeding(TensorDataset):
    def __getitem__(self, index):
        torch.manual_seed(index)
        return super().__getitem__(index)


@pytest.mark.parametrize(("kind", "count"), [("cuda", 3), ("mps", 1)])
def test_the_generator_of_every_device_is_restored(kind, count):
    with pretended(kind, index=count - 1, count=count):
        read = torch.cuda.get_rng_state_all if kind == "cuda" else lambda: [torch.mps.get_rng_state()]
        before = [state.tolist() for state in read()]
        measure(m.mlp().to(kind), Reseeding(*vectors()))
        assert [state.tolist() for state in read()] == before


def test_a_seed_that_waits_for_cuda_to_start_is_restored():
    if torch.cuda.is_initialized():
        pytest.skip("CUDA has started")
    before = list(torch.cuda._lazy_seed_tracker.get_calls())
    measure(m.mlp(), Reseeding(*vectors()))
    assert before[-1] is not None and torch.cuda._lazy_seed_tracker.get_calls() == before


@both_kinds
@pytest.mark.filterwarnings("ignore:The pass draws random numbers")
def test_draws_on_the_device_are_the_same_at_each_measurement(kind):
    with pretended(kind):
        tracker = Tracker(m.mlp().to(kind), vectors(), forward_fn=lambda net, b: net(b[0] + torch.randn_like(b[0])))
        first = tracker.measure()
        torch.rand(5, device=kind)
        assert_same_scalars(tracker.measure(), first, 1e-6)


ALLOCATIONS = {
    "empty_like": torch.empty_like,
    "empty": lambda x: torch.empty(x.shape),
    "new_empty": lambda x: x.new_empty(x.shape),
    "rows": lambda x: torch.empty_like(x.flatten(0, -2)).view(x.shape),
}


@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_kernels_outside_the_dispatcher_change_no_number(allocation, monkeypatch):
    def fused(self, x, plain=nn.LayerNorm.forward):
        out = ALLOCATIONS[allocation](x)
        with _disable_current_modes():
            out.data.copy_(plain(self, x))
        return out

    model = m.Transformer()
    expected = measure(model, padded_texts())
    monkeypatch.setattr(nn.LayerNorm, "forward", fused)
    assert_same_scalars(measure(model, padded_texts()), expected, 1e-6)


def test_noise_that_is_drawn_into_an_empty_tensor_is_not_taken_for_data():
    class Model(m.NoForward):
        def __init__(self):
            super().__init__()
            self.generator = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

        def loss(self, batch):
            return self.generator(torch.empty_like(batch[0]).normal_()).mean() + super().loss(batch)

    assert list(measure(Model(), vectors()).scalars) == ["input", "net.relu1", "net.relu2"]


def wide():
    return nn.Sequential(nn.Linear(8, 20_000), nn.ReLU(), nn.Linear(20_000, 16), nn.Tanh())


@both_kinds
def test_batches_are_sized_by_the_free_memory(kind):
    net, sizes, data = wide(), [], loader(vectors(128), 128)
    expected = measure(net, data, layers="3")
    net[1].register_forward_hook(m.spy(lambda _, args, __: sizes.append(len(args[0]))))
    with pretended(kind, capacity=16 * 2**20):  # A whole batch would take 20 MB.
        found = measure(net.to(kind), data, layers="3")
    assert 16 < max(sizes) < 64
    assert_same_scalars(found, expected, 1e-3)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("Tried to allocate"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_after_running_out_of_memory_all_is_freed_and_smaller_batches_are_tried(error):
    net, held, sizes = m.settled(m.mlp()), [], []
    expected = Tracker(net, loader(batch_size=24)).measure()

    @m.spy
    def hungry(module, args):
        assert all(tensor() is None for tensor in held)
        sizes.append(len(args[0]))
        if len(args[0]) > 10:
            activations = torch.empty(1000)
            held.append(weakref.ref(activations))
            raise error

    net.relu1.register_forward_pre_hook(hungry)
    tracker = Tracker(net, loader(batch_size=24))
    with pytest.warns(GeometryWarning, match="ran out of memory, and was repeated in batches of 6"):
        assert_same_scalars(tracker.measure(), expected, 1e-5)
    tracker.measure()
    assert len(held) == sizes.count(24) == 1


@pytest.mark.slow
def test_stacks_shrink_to_what_is_free_and_to_one_layer_after_a_failure():
    net = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(8, 8), nn.Tanh())))
    with pretended("cuda", capacity=2**34) as roomy:
        expected = measure(net.cuda(), vectors(256))
    with pretended("cuda", capacity=roomy.peak // 2):
        assert_same_scalars(measure(net.cuda(), vectors(256)), expected, 1e-6)
    with pretended("cuda", capacity=roomy.peak // 2), pytest.MonkeyPatch.context() as patch:
        # Another process takes the memory after we have asked.
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (2**40, 2**40))
        with pytest.warns(GeometryWarning, match="ran out of memory"):
            assert_same_scalars(measure(net.cuda(), vectors(256)), expected, 1e-5)


@both_kinds
def test_the_clock_starts_once_training_kernels_are_done(kind, monkeypatch):
    with pretended(kind) as device:
        net, events, read_clock = m.mlp().to(kind), [], time.perf_counter
        tracker = Tracker(net, vectors())
        net.register_forward_pre_hook(m.spy(lambda *_: events.append("pass")))
        monkeypatch.setattr(
            clock, "time", SimpleNamespace(perf_counter=lambda: events.append(device.synchronised) or read_clock())
        )
        tracker.measure()
    # The first reading only notes when the run began.
    assert events[1] == 1 and "pass" in events


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_report_is_drawn_under_another_default_dtype(dtype):
    with default_dtype(dtype):
        make_trainer(GeometryMonitor(strict=True), max_epochs=1).fit(m.Plain(), loader())
        assert lightning_geom.reporting.figures("geometry") and Path("geometry/report.html").exists()


@pytest.mark.parametrize("options", [{}, {"points": "tokens"}, {"max_features": 5}])
def test_the_default_device_plays_no_part(options):
    model, batch = m.Transformer(), next(iter(padded_texts(48)))
    rows = DataLoader([{name: column[k] for name, column in batch.items()} for k in range(48)], 12)
    expected = Tracker(model, rows, **options).measure()
    with torch.device("meta"):  # As with "cuda", a factory without a `device` then gives what the host cannot use.
        tracker = Tracker(model, rows, dirpath="geometry", **options)
        assert_same_scalars(tracker.measure(), expected, 1e-6)
        tracker.state_dict()


def test_every_new_tensor_of_the_library_names_its_device():
    factories = {"tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "linspace", "eye"}
    factories |= {"rand", "randn", "randint", "randperm", "triu_indices", "empty_strided"}
    root = Path(lightning_geom.__file__).parent
    calls = [
        (f"{path.name}:{node.lineno}", node)
        for path in root.rglob("*.py")
        if "experiments" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in {f"torch.{name}" for name in factories}
    ]
    assert len(calls) > 40
    assert [place for place, call in calls if not {"device", None} & {keyword.arg for keyword in call.keywords}] == []


@pytest.mark.slow
def test_persistent_workers_that_are_spawned():
    validation = loader(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    make_trainer(callback := monitor(), max_epochs=1).fit(m.Plain(), loader(), validation)
    assert steps(callback) == [0, 4]
