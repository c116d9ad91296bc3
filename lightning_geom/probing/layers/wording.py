"""What a plan tells the user: the lines of the start message, and warnings about its choices."""

from collections.abc import Iterator

from lightning_geom._errors import Note, listed
from lightning_geom.probing.layers.calling import stops_short
from lightning_geom.probing.layers.hooks import Place
from lightning_geom.probing.layers.masks import Padding
from lightning_geom.probing.layers.pooling import Pooling
from lightning_geom.probing.layers.selection import Selection
from lightning_geom.probing.layers.survey import Survey
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.layers.tokens import plan_tokens


def omission_notes(survey: Survey, automatic: Selection) -> Iterator[Note]:
    trace = survey.trace
    problems = [survey.rows(place).problem for place in automatic.unreadable]
    if problems and (trace.observed.sorts_samples or 3 * len(problems) >= automatic.considered):
        names = listed([survey.name(place) for place in automatic.unreadable])
        advice = "Pass a `forward_fn` that runs them on all samples in their order, or name other `layers`"
        yield Note(f"{names} cannot be measured: {problems[0]}. {advice}")
    weights = {name: sum(p.numel() for p in m.parameters(recurse=False)) for name, m in survey.modules.items()}
    if survey.caller.is_step and (
        stops_short(survey) or 2 * sum(map(weights.__getitem__, trace.unreached)) > sum(weights.values())
    ):
        cause = f"failed ({trace.failure}) before it ran" if trace.failure else "does not run"
        text = f"{survey.caller.description} {cause} {listed(trace.unreached)}, which are left out"
        yield Note(f"{text}. A `forward_fn` can run them")


def pooling_notes(
    survey: Survey, taps: list[Tap], paddings: list[Padding], decoded: set[Place], pooling: Pooling, has_mask_fn: bool
) -> Iterator[Note]:
    """`decoded` are the places whose padding may not be that of the encoder."""
    layers = [tap for tap in taps if tap.input is not None]
    unstated = [tap for tap in layers if tap.token_axis is None or (tap.mask and tap.mask.rule == "all")]
    unmasked = [tap.name for tap in unstated if tap.place in decoded]
    if unmasked and pooling in (None, "auto"):
        text = f"{listed(unmasked)} may have other padding than the encoder's mask shows. Set `mask_fn` or `pooling`."
        yield Note(text, is_fault=True)
    fillers = [p.filler for p in paddings if p.filler is not None and any(t.mask == p.mask for t in layers)]
    if fillers and not unmasked and pooling != "flatten":
        text = f"Token id {fillers[0]} looks like padding, but nothing marks it so, and it counts as a real token"
        yield Note(f"{text}. Say which positions are real with `mask_fn`")
    maps = [tap.name for tap in layers if tap.token_axis is None and len(survey.value(tap.place).shape) > 3]
    if maps and pooling in ("first_token", "last_token"):
        yield Note(f"{listed(maps)} are maps, with no {pooling}, so they are flattened")
    if has_mask_fn and not any(tap.mask and tap.mask.key is None for tap in taps):
        yield Note("`mask_fn` is not used: no measured layer has as many positions as its mask", True)


def hint(survey: Survey, taps: list[Tap], features: str, has_label_fn: bool) -> str:
    trace = survey.trace
    targets = [number for number in sorted(trace.observed.class_targets) if trace.fields[number].ndim == 1]
    if targets and not set(targets) & set(trace.label_fields.values()) and not has_label_fn:
        return f"the loss takes {trace.field_name(targets[0])} for classes, which `label_fn` could name"
    try:
        tokens = plan_tokens(survey, taps, features, (), None)
    except Exception:  # A suggestion is not worth a measurement.
        return ""
    if tokens.labels is not None:
        return f'{tokens.labels.origin} has a label for each position, which points="tokens" would use'
    return 'points="tokens" measures single tokens in place of whole texts' if tokens.is_text else ""


def summary(survey: Survey, taps: list[Tap], pooling: Pooling, reads_tokens: bool) -> dict[str, str]:
    tops = [call for call in survey.trace.calls.values() if call.is_top and call.top in survey.path.all]
    modules = list(dict.fromkeys(call.site.module or "forward" for call in tops))
    sequences = [tap for tap in taps if tap.token_axis]
    padded = [tap for tap in sequences if tap.mask is None or tap.mask.rule != "all"]
    masks = dict.fromkeys(tap.mask.name if tap.mask else "each sample's size" for tap in padded)
    pooling = pooling or "auto"
    how = "your function" if callable(pooling) else pooling
    if reads_tokens:
        how = "none"
    elif pooling == "auto":
        how = "a robust mean over the real positions of sequences, else flattened" if sequences else "flattened"

    def where(place: Place) -> str:
        module = survey.names[place.site] if place.site.module else "the model"
        numbers = sorted(survey.value(place).lineage.fields)
        parts = [survey.trace.field_name(number) for number in numbers if survey.trace.field_names[number]]
        origin = f", from {listed(parts)}" if parts else ""
        return (f"what {module} gets" if place.side == "input" else f"the output of {module}") + origin

    call = survey.caller.description + (f", which runs {listed(modules)}" if survey.caller.is_step else "")
    return {
        "call": call + (f"; one of its {survey.path.views} views is measured" if survey.path.views > 1 else ""),
        "layers": ", ".join(tap.name for tap in taps if tap.input is not None),
        "pooling": how + (f"; padding from {', '.join(masks)}" if masks else ""),
        "inputs": "; ".join(f"{tap.name} is {where(tap.place)}" for tap in taps if tap.input is None),
    }
