"""What checks need of a run. Each requirement gives None if it is met, and else says what is missing."""

from lightning_geom.findings.finding import Evidence, Requirement
from lightning_geom.training.record import StepRecord

# With fewer rows, rare units look dead and the dimension is mostly noise.
_ENOUGH_ROWS = 32
ENOUGH_SAMPLES = 64
LATE = 0.75  # Of a run.
_LEAST_LATE_STEPS = 200
_NO_TARGET = "is for losses that torch computes from an output and a target, such as cross_entropy and mse_loss"


def steps(count: int) -> Requirement:
    return lambda run: None if run.now.step - run.start.step >= count else f"needs {count} training steps"


def quantities(*names: str) -> Requirement:
    """Require that one of these quantities is measured."""

    def requirement(run: Evidence) -> str | None:
        is_measured = any(name in row for row in run.now.scalars.values() for name in names)
        return None if is_measured else 'needs the default quantities: add "default" to `metrics`'

    return requirement


def observed(topic: str, otherwise: str) -> Requirement:
    return lambda run: None if topic in run.now.observations else otherwise


def enough_rows(run: Evidence) -> str | None:
    return None if run.now.samples >= _ENOUGH_ROWS else f"needs a probe of {_ENOUGH_ROWS} samples"


def labels(run: Evidence) -> str | None:
    has_targets = any("knn_r2" in row for row in run.now.scalars.values()) or "r2" in run.now.output
    return None if run.now.chance >= 0 or has_targets else "needs labels, which `label_fn` can name"


def classes(run: Evidence) -> str | None:
    return None if run.now.chance >= 0 else "needs class labels, which `label_fn` can name"


def training_batches(run: Evidence) -> str | None:
    if run.training is None:
        return 'needs the first training batches, or for a Tracker `extra_probes={"train": ...}`'
    return None if run.training.samples >= ENOUGH_SAMPLES else f"needs {ENOUGH_SAMPLES} training samples"


def validation_data(run: Evidence) -> str | None:
    if run.start.split != "validation":
        return "needs validation data as the probe"
    return None if run.start.samples >= ENOUGH_SAMPLES else f"needs {ENOUGH_SAMPLES} validation samples"


def watched_steps(run: Evidence) -> str | None:
    if run.steps.failure:
        return f"needs the real steps, which could not be watched ({run.steps.failure})"
    return None if run.steps.blocks else "needs the real steps, which a plain loop shows with `tracker.observe`"


def loss_with_target(run: Evidence) -> str | None:
    return watched_steps(run) or (None if run.steps.data_terms else _NO_TARGET)


def is_late(record: StepRecord) -> bool:
    return record.has_ended or record.step >= LATE * record.last_step


def late_steps(run: Evidence) -> str | None:
    """Require most of a run that is no smoke test, since much is learned only late."""
    record = run.steps
    if record.steps < _LEAST_LATE_STEPS:
        return f"needs {_LEAST_LATE_STEPS} training steps"
    return None if is_late(record) else "needs three quarters of a run whose length is known"
