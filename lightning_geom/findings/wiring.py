"""Rules on how the model and its loss are put together. The trial passes show these before the first update."""

from lightning_geom.findings import requirements
from lightning_geom.findings.finding import Evidence, Symptom, rule

_NO_LOSS = "needs a step whose loss compares the output with labels, and comes before any metric"
_NO_TRACE = "needs trial passes, which this stored run did not record"
_NO_PADDING = "is for batches that are padded at their end to different lengths, and give a vector for each sample"
_REMEDIES = {
    ("logits", "probabilities"): "so it squashes them a second time and the gradients all but vanish. Remove the "
    "softmax or sigmoid before the loss",
    ("logits", "rectified values"): "so an output that falls below 0 gets no gradient, and its class may never be "
    "predicted. Remove the activation after the last layer",
    ("log-probabilities", "probabilities"): "so its gradients vanish on the samples that are most wrong. Use "
    "log_softmax in place of softmax",
    ("log-probabilities", "logits"): "so it can fall without bound. Apply log_softmax first, or use cross_entropy",
    ("log-probabilities", "rectified values"): "so it can fall without bound. Put log_softmax in the place of the last "
    "activation",
}


@rule(needs=[requirements.observed("loss", _NO_LOSS)])
def wrong_loss_input(run: Evidence) -> Symptom | None:
    """Look for an output whose range or shape the loss does not expect."""
    facts = run.now.observations["loss"]
    if "output_shape" in facts:
        return Symptom(
            [facts["layer"]],
            f"The loss broadcasts outputs of shape {tuple(facts['output_shape'])} against targets of shape "
            f"{tuple(facts['target_shape'])}. That compares each output with every target of the batch, and the "
            "model learns their mean. Give both the same shape, as with `output.view_as(target)`.",
        )
    if (remedy := _REMEDIES.get((facts.get("takes", ""), facts.get("gets", "")))) is None:
        return None
    return Symptom([facts["layer"]], f"The loss takes {facts['takes']} but gets {facts['gets']}, {remedy}.")


@rule(
    needs=[
        requirements.observed(
            "mixing", "needs batches of several samples, which the model neither sorts nor fits its weights to"
        )
    ]
)
def mixed_samples(run: Evidence) -> Symptom | None:
    """Look for a sample's output that depends on the rest of its batch."""
    if not (facts := run.now.observations["mixing"]):
        return None
    where = "before this layer" if facts["side"] == "input" else "in this layer"
    return Symptom(
        [facts["layer"]],
        f"The output for one sample changes with the other samples of its batch, in evaluation mode. They get mixed "
        f"{where}. Check for a `view` or `reshape` that should be a `permute`, for `batch_first`, and for a softmax or "
        "a mean over the wrong `dim`.",
    )


@rule(needs=[requirements.observed("future", "is for models whose target is their input, shifted by one")])
def sees_future(run: Evidence) -> Symptom | None:
    """Look for a next-token model or a forecaster that can read its target."""
    if not (facts := run.now.observations["future"]):
        return None
    position = facts["position"]
    return Symptom(
        [facts["layer"]],
        f"The target is the input shifted by one, and the output at position {position - 1} changes with the input at "
        f"position {position}. The model can read its target, so its loss means nothing. Check the causal mask, and "
        "any bidirectional layer or padding on both sides.",
    )


@rule(needs=[requirements.observed("dropout", _NO_TRACE)])
def dropout_in_eval(run: Evidence) -> Symptom | None:
    """Look for dropout that stays on in evaluation mode."""
    if not (facts := run.now.observations["dropout"]):
        return None
    return Symptom(
        [facts["layer"]],
        "Dropout is applied after this layer in evaluation mode, so validation and predictions are random and worse "
        "than they could be. Pass `training=self.training` to `F.dropout`, or build an `nn.Dropout` in `__init__`.",
    )


@rule("mixed_samples", needs=[requirements.observed("padding", _NO_PADDING)])
def reads_padding(run: Evidence) -> Symptom | None:
    """Look for an output that changes with the amount of padding."""
    if not (facts := run.now.observations["padding"]):
        return None
    return Symptom(
        [facts["layer"]],
        "Batches are padded to different lengths, and the output for a sample changes with the length of its batch. "
        "Leave the padding out of any pooling and attention, and read a recurrent state at each sample's own end.",
    )
