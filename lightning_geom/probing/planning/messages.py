"""What planning tells the user: the lines of the start message, and warnings about its choices."""

from collections.abc import Collection, Iterator, Sequence

from lightning_geom._errors import Note, ProbeError, listed
from lightning_geom.probing.planning.padding import Padding
from lightning_geom.probing.planning.selection import Selection
from lightning_geom.probing.planning.token_plan import plan_tokens
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.pooling import Pooling


def omission_notes(trials: Trials, selection: Selection) -> Iterator[Note]:
    """Yield a warning if the automatic choice leaves out much of the network."""
    trace = trials.trace
    unreadable = selection.unreadable
    if unreadable and (trace.observed.sorts_samples or 3 * len(unreadable) >= selection.considered):
        names = listed([trials.name(place) for place in unreadable])
        advice = "Pass a `forward_fn` that runs them on all samples in their order, or name other `layers`"
        yield Note(f"{names} cannot be measured: {trials.rows(unreadable[0]).problem}. {advice}")
    if trace.observed.has_jagged_tensors:
        yield Note(
            "Layers that give nested tensors cannot be measured, and are left out. A `forward_fn` that runs the "
            "model on a padded tensor, with a `mask_fn`, measures them"
        )
    sizes = {name: sum(p.numel() for p in m.parameters(recurse=False)) for name, m in trials.modules.items()}
    misses_most_weights = 2 * sum(sizes[name] for name in trials.unreached) > sum(sizes.values())
    if trials.caller.is_step and (trials.stops_short or misses_most_weights):
        cause = f"failed ({trace.failure}) before it ran" if trace.failure else "does not run"
        text = f"{trials.caller.description} {cause} {listed(trials.unreached)}, which are left out"
        yield Note(f"{text}. A `forward_fn` can run them")


def pooling_notes(
    trials: Trials,
    specs: Sequence[LayerSpec],
    paddings: list[Padding],
    in_decoder: Collection[Place],
    pooling: Pooling,
    has_mask_fn: bool,
) -> Iterator[Note]:
    """Yield the warnings on padding and pooling. The padding of the places `in_decoder` may not be the encoder's."""
    layers = [layer for layer in specs if not layer.is_input]
    unpadded = [layer for layer in layers if layer.token_axis is None or (layer.mask and not layer.mask.marks_padding)]
    doubtful = [layer.name for layer in unpadded if layer.place in in_decoder]
    if doubtful and pooling in (None, "auto"):
        text = f"{listed(doubtful)} may have other padding than the encoder's mask shows. Set `mask_fn` or `pooling`."
        yield Note(text, is_fault=True)
    used_masks = {layer.mask for layer in layers}
    ids = [each.unmarked_id for each in paddings if each.unmarked_id is not None and each.mask in used_masks]
    if ids and not doubtful and pooling != "flatten":
        text = f"Token id {ids[0]} looks like padding, but nothing marks it so, and it counts as a real token"
        yield Note(f"{text}. Say which positions are real with `mask_fn`")
    maps = [layer.name for layer in layers if layer.token_axis is None and len(trials.value(layer.place).shape) > 3]
    if maps and pooling in ("first_token", "last_token"):
        yield Note(f"{listed(maps)} are maps, with no {pooling}, so they are flattened")
    if has_mask_fn and not any(layer.mask and layer.mask.key is None for layer in specs):
        yield Note("`mask_fn` is not used: no measured layer is known to have its mask's positions", is_fault=True)


def token_hint(trials: Trials, layers: Sequence[LayerSpec], features: str) -> str:
    """Return a line that suggests `points="tokens"` where that would show more, or else an empty one."""
    try:
        tokens = plan_tokens(trials, layers, features).plan
    except ProbeError:  # The layers have no tokens.
        return ""
    if tokens.labels is not None:
        return f'{tokens.labels.origin} has a label for each position, which points="tokens" would use'
    return 'points="tokens" measures single tokens in place of whole texts' if tokens.is_text else ""


def describe_call(trials: Trials) -> str:
    text = trials.caller.description
    if trials.caller.is_step:
        modules = dict.fromkeys(call.module or "forward" for call in trials.calls_on_path if call.is_top)
        text += f", which runs {listed(list(modules))}"
    if trials.path.views > 1:
        text += f"; one of its {trials.path.views} views is measured"
    return text


def describe_pooling(layers: Sequence[LayerSpec], pooling: Pooling, reads_tokens: bool) -> str:
    sequences = [layer for layer in layers if layer.token_axis]
    if reads_tokens:
        text = "none"
    elif callable(pooling):
        text = "your function"
    elif pooling is None or pooling == "auto":
        text = "a robust mean over the real positions of sequences, else flattened" if sequences else "flattened"
    else:
        text = pooling
    padded = [layer for layer in sequences if layer.mask is None or layer.mask.marks_padding]
    masks = dict.fromkeys(layer.mask.name if layer.mask else "each sample's size" for layer in padded)
    return f"{text}; padding from {', '.join(masks)}" if masks else text


def _describe_place(trials: Trials, place: Place) -> str:
    module = trials.names[place.call] if place.call.module else "the model"
    text = f"what {module} gets" if place.side == "input" else f"the output of {module}"
    fields = [trials.trace.fields[number] for number in sorted(trials.value(place).lineage.fields)]
    paths = [field.path for field in fields if field.name]
    return f"{text}, from {listed(paths)}" if paths else text


def describe_inputs(trials: Trials, layers: Sequence[LayerSpec]) -> str:
    return "; ".join(f"{layer.name} is {_describe_place(trials, layer.place)}" for layer in layers if layer.is_input)
