"""What checks need of a run. Each requirement gives None if it is met, and else says what is missing."""

from lightning_geom.findings.finding import Evidence, Requirement

# With fewer rows, rare units look dead and the dimension is mostly noise.
_ENOUGH_ROWS = 32
ENOUGH_SAMPLES = 64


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
