"""Warning if a layer's row depends on more than its sample, or if a pass leaves a trace."""

from collections.abc import Sequence

from lightning_geom._errors import Note, listed
from lightning_geom.probing.planning import observations
from lightning_geom.probing.planning.runner import TrialRunner
from lightning_geom.probing.planning.trace import NOWHERE
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.masks import MaskFn


def check_rows(runner: TrialRunner, trials: Trials, layers: Sequence[LayerSpec], mask_fn: MaskFn | None) -> list[Note]:
    """Return a warning for each thing besides the samples that the numbers depend on."""
    if unsteady := [layer.name for layer in layers if trials.response(layer.place).is_unsteady]:
        text = (
            f"The same batch gives other rows at {listed(unsteady)} each time, so the pass changes state that "
            "cannot be restored, such as a library's global. Measuring then changes your training too. Keep that "
            "state in a plain attribute of the module, or pass a `forward_fn` that leaves it alone"
        )
        return [Note(text, is_fault=True)]
    notes = []
    if random := [layer.name for layer in layers if trials.is_random(layer.place)]:
        text = (
            f"The pass draws random numbers that reach {listed(random)}. They are the same at every measurement, and "
            "the numbers there depend on them."
        )
        if observations.dropout(trials):
            notes.append(Note(f"{text} Dropout is on in evaluation mode", covered_by="dropout_in_eval"))
        elif NOWHERE in trials.trace.inspection.unowned:
            notes.append(Note(f"{text} A layer is built anew in each pass", covered_by="not_learning"))
        else:
            notes.append(Note(f"{text} A `forward_fn` without such draws measures the samples as they are"))
    # In a probe that is one whole batch, such as one graph, that batch is the data.
    is_one_batch = len(runner.probe.counts) == 1 and len(trials.batches) == 1
    mixed = [layer.name for layer in layers if trials.rows(layer.place).mixes_samples]
    if mixed and not is_one_batch:
        text = (
            f"A sample's row at {listed(mixed)} depends on the other samples of its batch, and so do the numbers there."
        )
        if observations.mixing(trials):
            advice = "Unless that is meant, check `view`, `reshape`, `batch_first` and `dim` in the model"
            notes.append(Note(f"{text} {advice}", covered_by="mixed_samples"))
        else:
            notes.append(Note(f"{text} A `forward_fn` that does not mix samples, or other `layers`, avoid this"))
    if any(layer.mask and layer.mask.marks_padding for layer in layers):
        # The user has chosen to keep the padding of these.
        unmasked = {layer.name for layer in layers if layer.pooling == "flatten" or callable(layer.pooling)}
        if padded := [name for name in runner.layers_moved_by_padding(trials, layers, mask_fn) if name not in unmasked]:
            text = (
                f"A sample's row at {listed(padded)} depends on its padding. Either the model lets padding reach real "
                "positions, or these layers have other padding than the mask shows, which `mask_fn` can correct"
            )
            notes.append(Note(text))
    return notes


def check_restorable(runner: TrialRunner, trials: Trials) -> list[Note]:
    """Return a warning that names the attributes which a pass changes for good."""
    if not (changed := runner.unrestorable_changes(trials)):
        return []
    names = listed([f"`{path}` ({kind})" for path, kind in changed.items()])
    text = (
        f"Running {trials.caller.description} on the probe changes {names}, which cannot be restored, since it holds "
        "native code or is shared with a thread. If training reads it, measuring changes your training. "
        "Pass a `forward_fn` that only calls the network"
    )
    return [Note(text)]
