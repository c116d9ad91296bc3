"""`ProbeTracker`."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_geom._errors import Note, describe
from lightning_geom.findings.finding import Evidence, Finding
from lightning_geom.findings.review import check_statuses, review
from lightning_geom.measurement.cka_reference import reference_maps
from lightning_geom.measurement.evaluator import Evaluator, SnapshotRequest
from lightning_geom.measurement.faults import Faults, warn_of_failed_rule
from lightning_geom.measurement.keys import absent_quantities
from lightning_geom.measurement.layer_result import with_one_nan
from lightning_geom.measurement.memory import REMEDY, tracking_needs
from lightning_geom.measurement.movement import Movement, find_movement
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.probe_key import find_keys
from lightning_geom.measurement.record import Heading, RunRecord
from lightning_geom.measurement.resuming import changed_curves, settings_of
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.state import State
from lightning_geom.measurement.weights import Sampled, norms_and_changes, sample_weights
from lightning_geom.probing.data import ProbeData
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.reading.batch_norm import new_batch_norms
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.batches import Batch
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.probing.state.weights import Weights, init_gaussian, load_weights

log = logging.getLogger("lightning_geom")

_NO_KEY = (
    "The batches hold no samples that could encrypt the reference of cka_to_start, so it is left out of checkpoints, "
    "and after a resume that curve starts again. A `probe` whose batches hold the samples themselves avoids this"
)
_OTHER_PROBE = (
    "The probe differs from that of the earlier steps, so curves may jump, and cka_to_start and the findings start "
    "again. A fixed `probe` with the same `probe_size` and `seed` avoids this"
)
_SPARE_THE_COPY = "`random_baseline=False` and a `probe` that can be indexed, which spare a copy of the weights"


class _Attached(NamedTuple):
    reader: ProbeReader
    evaluator: Evaluator
    options: Options


def _warn_unless_found(faults: Faults, ignore: Collection[str], notes: Iterable[Note]) -> None:
    faults.note(note for note in notes if not note.covered_by or note.covered_by in ignore)


class ProbeTracker:
    """Owns one probe's history, CKA reference, baseline and findings. No other code changes them.

    It outlives a Trainer's run. To measure, it must be attached to a model and its data. Every rank
    has one, and must make the same calls. The exported `Tracker` and `GeometryMonitor` are both built on it.
    """

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.heading = Heading()
        self._state = State()
        self._attached: _Attached | None = None
        self._streamed_probe: Probe | None = None  # From a stream that the user gave, which may not give it again.
        self.copied_from: list[Any] | None = None  # The data sets behind `copies`, if this process copied them.
        self._is_unlocked = False
        self._has_measured = False  # Since it was attached or its state was loaded.

    def __getstate__(self) -> dict[str, Any]:
        # A pickled state has its CKA reference only in encrypted form.
        return vars(self) | {"_is_unlocked": False, "_has_measured": False}

    def without_samples(self) -> "ProbeTracker":
        """Return a tracker with the same state, and with neither the model nor the samples, to be pickled."""
        bare = ProbeTracker(self.faults)
        bare.heading = self.heading
        bare._state = self._state
        return bare

    def attach(self, runtime: Runtime, data: ProbeData, options: Options) -> None:
        """Measure this model from now on. The samples are drawn anew, since the data may have changed."""
        warn = partial(_warn_unless_found, self.faults, options.ignore)
        reader = ProbeReader(runtime, data, options, partial(tracking_needs, options), warn, self._streamed_probe)
        self._attached = _Attached(reader, Evaluator(reader, options, self.faults.raises_errors), options)
        self._state.copies = list(data.copies)
        self._is_unlocked = False
        self._has_measured = False

    def detach(self) -> None:
        """Let go of the model and of all that is on its device."""
        if self._attached is not None and not self.reader.data.can_rebatch and not self.reader.data.copies:
            self._streamed_probe = self.reader.drawn_probe
        self._attached = None

    @property
    def is_attached(self) -> bool:
        return self._attached is not None

    @property
    def _parts(self) -> _Attached:
        assert self._attached is not None
        return self._attached

    @property
    def reader(self) -> ProbeReader:
        return self._parts.reader

    @property
    def history(self) -> list[Snapshot]:
        return self._state.history

    @property
    def findings(self) -> list[Finding]:
        return self._state.findings

    @property
    def baseline(self) -> Snapshot | None:
        return self._state.baseline

    @property
    def copies(self) -> list[Batch]:
        """The probe's batches, if they were copied from training and can be stored."""
        return self._state.storable_copies

    @property
    def copies_folder(self) -> str:
        return self._state.copies_folder

    def remember_copies_folder(self, folder: str) -> None:
        self._state.copies_folder = folder

    def set_status(self, status: str) -> None:
        self.heading = replace(self.heading, status=status)

    def describe(self) -> str:
        """Return the start message, or an empty one if no pass has run with the present plan."""
        return self.reader.describe(self._parts.options.reference) if self.is_attached else ""

    def _collect_warnings(self) -> None:
        self._state.warnings = list(dict.fromkeys([*self._state.warnings, *self.faults.warnings]))

    def record(self, others: Mapping[str, "ProbeTracker"] | None = None) -> RunRecord:
        """Return a read-only view of the run, with the trackers of further probes."""
        self._collect_warnings()
        state = self._state
        return RunRecord(
            heading=self.heading,
            run_id=state.run_id,
            history=tuple(state.history),
            baseline=state.baseline,
            findings=tuple(state.findings),
            warnings=tuple(state.warnings),
            description=state.description,
            training=state.training,
            checks=dict(state.checks),
            probes={name: other.record() for name, other in (others or {}).items()},
        )

    def state_dict(self, complete: bool = False) -> dict[str, Any]:
        self._collect_warnings()
        return self._state.state_dict(complete)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state = State.from_state_dict(saved)
        self._is_unlocked = False
        self._has_measured = False

    @property
    def has_old_key(self) -> bool:
        """Whether the state is from a checkpoint of version 1 or 2, and `unlock` has yet to run."""
        return self._state.cka.has_old_key

    def unlock(self) -> None:
        """Decrypt a checkpoint's CKA reference with the probe's samples, or drop it if they are not the same."""
        (reader, evaluator, options), state = self._parts, self._state
        ranks = reader.runtime.ranks
        identity = reader.probe.identity + (f" {options.probe_size} tokens" if options.points == "tokens" else "")
        key = None
        stored_key = None
        with ranks.together():
            if options.needs("start"):
                state.cka.key_drawn_as = ranks.broadcast(state.cka.key_drawn_as or reader.probe.drawn_as)
                key, stored_key = find_keys(reader, state.cka.key_drawn_as, state.cka.has_old_key)
            if not options.needs("start") or ranks.rank != 0:
                state.cka.clear()
            is_same = ranks.broadcast(state.cka.unlock(stored_key, key) and state.probe_identity in ("", identity))
        state.probe_identity = identity
        self._is_unlocked = True
        evaluator.drop_caches()
        if not is_same:
            state.cka.clear()
            self.faults.note([Note(_OTHER_PROBE)])
        if options.needs("start") and key is None and ranks.rank == 0:
            self.faults.note([Note(_NO_KEY)])

    @contextmanager
    def _with_weights(self, weights: Weights | None) -> Iterator[None]:
        if weights is None:
            yield
            return
        self.reader.check_memory(REMEDY)
        self.reader.check_memory(_SPARE_THE_COPY, copies_of_weights=2)
        with self.reader.runtime.scratch_weights():
            load_weights(self.reader.runtime.model, weights)
            yield

    def _movement(self) -> Movement:
        state = self._state
        earlier = Movement(state.unmoved, [], state.history[-1].moved if state.history else 0)
        trained = self.reader.plan.trained_modules
        try:
            return find_movement(self.reader.runtime, trained, earlier)
        except Exception as error:  # Unusual weights must not cost the measurement.
            warn_of_failed_rule(self.faults, "not_learning", error)
            return earlier

    def _sample_weights(self) -> Sampled:
        runtime = self.reader.runtime
        try:
            with runtime.ranks.together():
                return sample_weights(runtime, with_vectors=not self.history)
        except Exception as error:  # Unusual weights must not cost the measurement.
            self.faults.note([Note(f"The norms of the weights are left out ({describe(error)})")])
            return Sampled({}, [])

    def _schedule_fields(self, step: int, is_present: bool) -> dict[str, float]:
        """Return the first rank's learning rate and progress, since all ranks must come to the same findings."""
        runtime = self.reader.runtime
        rate = runtime.learning_rate() if is_present else math.nan
        return with_one_nan(runtime.ranks.broadcast({"learning_rate": rate, "progress": step / runtime.last_step()}))

    def new_batch_norms(self) -> tuple[str, ...]:
        """Return the BatchNorm modules whose statistics a measurement of the present weights has to estimate."""
        model = self.reader.runtime.model
        return new_batch_norms(model, also_in_eval_mode=not self.history and not model.training)

    def _has_new_probe(self) -> bool:
        return self.history[-1].probe not in ("", self.reader.probe.fingerprint)

    def _take_up_history(self, snapshot: Snapshot) -> None:
        """Say which curves a resumed run changes, and give its first snapshot the maps that a checkpoint lacks."""
        state = self._state
        self.faults.note(changed_curves(state.history[-1], snapshot, state.settings, settings_of(self._parts.options)))
        first = state.history[0]
        if (samples := self._parts.evaluator.samples) is not None and first.probe in ("", snapshot.probe):
            maps = first.maps or reference_maps(state.cka.layers, samples)
            state.history[0] = replace(first, maps=maps, colours=snapshot.colours, class_names=snapshot.class_names)

    def measure(self, step: int, epoch: int, weights: Weights | None = None) -> Snapshot:
        """Add a snapshot to the history: of the present weights, or of a copy of earlier `weights`."""
        state, options = self._state, self._parts.options
        if not self._is_unlocked:
            self.unlock()
        with self._with_weights(weights):
            movement = self._movement()
            sampled = self._sample_weights()
            first_weights = state.first_weights if state.history else sampled.modules
            fields = {
                "step": step,
                "epoch": epoch,
                "still": movement.still,
                "moved": movement.moved,
                "weights": norms_and_changes(sampled.modules, first_weights),
                "zeroed": [] if state.history else sampled.zeroed,
                **self._schedule_fields(step, is_present=weights is None),
            }
            request = SnapshotRequest(
                new_batch_norms=self.new_batch_norms(),
                cka_references=state.cka.layers,
                input_statistics=not state.history or self._has_new_probe(),
                maps=True,
                fields=fields,
            )
            snapshot, notes, new_references = self._parts.evaluator.measure(request)
        with self.reader.runtime.ranks.together():  # The histories of all ranks must stay equally long.
            if not state.history:
                notes += absent_quantities(options.metrics, snapshot)
            elif not self._has_measured:
                self._take_up_history(snapshot)
            if self.reader.runtime.ranks.rank == 0:
                state.cka.layers |= new_references
            self.faults.note(notes)
        if len(state.history) > 1:  # Only the first and the latest snapshot keep their maps.
            state.history[-1] = replace(state.history[-1], maps={}, colours=[], class_names={})
        state.history.append(snapshot)
        state.unmoved = movement.unmoved
        state.first_weights = first_weights
        state.settings = settings_of(options)
        state.description = self.describe()
        self._has_measured = True
        return snapshot

    def measure_baseline(self) -> None:
        """Measure the same architecture with Gaussian weights."""
        reader, evaluator, options = self._parts
        runtime = reader.runtime
        reader.check_memory(_SPARE_THE_COPY, copies_of_weights=1)
        with runtime.scratch_weights():
            with runtime.whole_weights():
                init_gaussian(runtime.model, seed=options.seed)
            request = SnapshotRequest(
                new_batch_norms=new_batch_norms(runtime.model, also_in_eval_mode=True),
                cka_references=self._state.cka.layers,
                fields={},
            )
            # Its warnings are dropped: a random network may well die, which says nothing about the user's.
            self._state.baseline = evaluator.measure(request).snapshot

    def add_training_inputs(self, snapshot: Snapshot) -> None:
        """Keep the snapshot of the first training batches, which some findings compare the probe with."""
        self._state.training = snapshot

    def review(self, others: Mapping[str, "ProbeTracker"], ignore: Collection[str]) -> list[Finding]:
        """Bring the findings up to date, log the new ones, and return those. All ranks come to the same."""
        state = self._state
        evidence = Evidence(state.history, {name: other.history for name, other in others.items()}, state.training)
        new = review(state.findings, evidence, state.reviewed, ignore, partial(warn_of_failed_rule, self.faults))
        state.checks = check_statuses(state.findings, evidence, ignore)
        # The last step is looked at again next time, since a further probe may still be catching up with it.
        latest = [snapshot for snapshot in (*state.history[-1:], state.training) if snapshot is not None]
        state.reviewed = max((snapshot.step for snapshot in latest), default=0)
        if self.faults.is_rank_zero:
            for finding in new:
                log.warning("lightning_geom found %s", finding)
        return new
