"""What each set-up gets with no options: its layers after `input`, in order, its labels and its features.

Braces expand as in a shell, so `h.{0,1}{.act,}` is `h.0.act h.0 h.1.act h.1`. The features are the last layer, unless
another is named. The labels are in the words of the start message. A comment that begins with "Doubtful" marks a
choice that is pinned so that a change is noticed, though someone who knows the model would make another.
"""

import re


def expanded(word):
    braces = re.search(r"\{(.*?)\}", word)
    if not braces:
        return [word]
    return [name for part in braces[1].split(",") for name in expanded(word.replace(braces[0], part, 1))]


def chosen(layers, labels, features=None):
    names = tuple(name for word in layers.split() for name in expanded(word))
    return {
        "layers": names,
        "features": features or names[-1],
        "labels": labels,
        "labelled": labels.endswith(" classes"),
    }


def classes(field):
    return f"batch[{field!r}], 3 classes"


NONE = "none"

EXPECTED = {
    # Images and video
    "Swin": chosen(
        "net.layers.0.blocks.{0.mlp.act,0,1.mlp.act} net.layers.0 net.layers.1.blocks.{0,1}{.mlp.act,} "
        "net.head.global_pool",
        classes(1),
    ),
    "ConvNeXt feature pyramid": chosen(
        "net.stages_0{.blocks.0.mlp.act,} net.stages_{1,2,3}.blocks.0{.mlp.act,} pool{,-2,-3,-4} head.input", classes(1)
    ),
    "LRASPP segmentation": chosen(
        "net.backbone.0 net.backbone.1{.block.0,.block.1,} net.backbone.2.block.{0,1} "
        "net.backbone.2.block.2{.avgpool,.activation,.scale_activation,} net.backbone.2 "
        "net.classifier.{cbr.2,scale.0,scale.2,high_classifier.input}",
        NONE,
    ),
    "video, frames folded by sample": chosen("net.{2,5,6} head.1", classes(1)),
    "video, frames folded by time": chosen("net.{2,5,6} rnn head.input", classes(1)),
    "MoCo": chosen(
        "net.conv1.{2,5} net.act1 net.maxpool net.layer{1,2,3,4}.0{.act1,} net.global_pool projector{.1,}",
        classes(1),
        features="net.global_pool",
    ),
    "ViT distilled from a convnet": chosen(
        "net.vit.layers.{0,1}{.mlp.activation_fn,} net.classifier.input", classes(1)
    ),
    "uint8 images, flip averaging": chosen("net.{2,3} net.{4,5}{.relu,} net.6", classes(1)),
    # Text, audio and time series
    "Llama language model": chosen("net.model.layers.{0,1}{.mlp.act_fn,} net.model", NONE),
    "OPT classifier": chosen("net.model.decoder.layers.{0,1}{.activation_fn,} net.model", classes("labels")),
    "GPT-2 with LoRA, left padding": chosen(
        "net.base_model.model.transformer.h.{0,1}{.mlp.act,} net.base_model.model.transformer", classes("labels")
    ),
    "T5 translation": chosen("net.encoder.block.{0,1}{.layer.0,.layer.1.DenseReluDense.act,} net.encoder", NONE),
    "Whisper encoder": chosen(
        "net.encoder.conv{1,2}.activation net.encoder.layers.{0,1}{.activation_fn,} net.encoder "
        "net.projector net.classifier.input",
        classes("labels"),
    ),
    "LSTM that sorts by length": chosen("net head.1", classes(2)),
    "unpacked GRU with lengths": chosen("project.1 net head.input", classes(2)),
    "bag of embeddings, inline mask": chosen("net.1 head.1", classes(1)),
    "masked TCN": chosen("net.{0,1,2}{.act,} head.input", classes("label")),
    "unrolled LSTM cell": chosen("net net-{2,3,4,5,6,7} head.1", classes(1)),
    # Point clouds, tables, retrieval and control
    "PointNet": chosen("align.{0.2,1} net.{0,1}.2 head.{1,3}", classes(1)),
    "VAE": chosen("net.{1,3} mean decoder.{1,3}", classes(1), features="mean"),
    "mixture of experts": chosen("net.{1,2,3,4}", classes(1)),
    # Doubtful: the embedding that the loss module's class weights read is not shown.
    "ArcFace": chosen("net.1", classes(1)),
    # Doubtful: the two embeddings that are multiplied are not shown.
    "two-tower recommender": chosen("input-2 {net,items}.1.{1,3}", NONE, features="net.1.3"),
    "double DQN": chosen("net.{1,3}", "unclear"),
    "NumPy preprocessing": chosen("net.{1,3}", classes(1)),
    # Doubtful: the loss uses batch[1] as numbers, which should make it a number to predict.
    "count regression": chosen("net.{1,3}", NONE),
    # Published architectures
    "DenseNet with checkpointing": chosen(
        "net.features.{relu0,pool0} net.features.denseblock1.denselayer{1,2}{.relu1,.relu2,} "
        "net.features.transition1.{relu,pool} net.features.denseblock2.denselayer{1.relu1,1.relu2,1,2.relu2,2} "
        "net.features.activation net.classifier.input",
        classes(1),
    ),
    # Doubtful: single branches are shown, and the outputs of the blocks `net.1` and `top.1` are not.
    "Inception with an auxiliary head": chosen("net.0 {net,top}.1.branch{1,2.0,2.1,3.0,3.1,4.0,4.1} top.2", classes(1)),
    "MLP-Mixer with CutMix": chosen("net.blocks.{0,1}{.mlp_tokens.act,.mlp_channels.act,} net.head_drop", classes(1)),
    "R(2+1)D on two clips": chosen("net.2 net.{3,4}{.conv1.0.2,.conv1.2,.conv2.0.2,} net.5", classes("label")),
    "ALBERT masked language model": chosen(
        "net.albert.encoder.albert_layer_groups.0{.albert_layers.0.activation,} "
        "net.albert.encoder.albert_layer_groups.0{.albert_layers.0.activation,}-2 "
        "net.albert.encoder.albert_layer_groups.0{.albert_layers.0.activation,}-3 net.predictions.activation",
        NONE,
        features="net.albert.encoder.albert_layer_groups.0-3",
    ),
    "Mamba, left padding": chosen(
        "net.backbone.layers.{0,1}{.mixer.in_proj.activation,.mixer.x_proj.activation,.mixer.x_proj.activation-2,} "
        "net.backbone",
        NONE,
    ),
    "DeBERTa question answering": chosen("net.deberta.encoder.layer.{0,1}{.intermediate.intermediate_act_fn,}", NONE),
    "masked autoencoder": chosen(
        "net.vit.layers.{0,1}{.mlp.activation_fn,} net.vit net.decoder.decoder_layers.0{.mlp.activation_fn,}",
        NONE,
        features="net.vit",
    ),
    "PatchTST with missing readings": chosen(
        "net.model.encoder.positional_encoder net.model.encoder.layers.{0,1}{.ff.1,} net.head.dropout",
        "batch['future_values'], 15 numbers to predict",
    ),
    "GIN with a virtual node": chosen("net.0{.nn.2,,.activation} update.2 net.1{.nn.2,} head.input", classes("y")),
    # Doubtful: the embedding whose distances are trained is not shown.
    "mined triplets": chosen("net.{2,5,6} embedder.{1,3}", classes(1)),
    # Handwritten methods
    "VQ-VAE": chosen("net.1 quantiser decoder.1", classes(1), features="quantiser"),
    "normalising flow": chosen(
        "net.{0,1,2}{.coupling.1,.coupling.3,.coupling.activation,.coupling.activation-2,}", NONE
    ),
    "neural ODE": chosen("net.1 field.1 field.1-{2,3,4,5,6,7,8,9,10,11,12} head.input", classes(1)),
    "set transformer": chosen("{gather,spread,pool}{.feed.1,}", classes(2)),
    "FiLM": chosen("input-2 gru net.1 act act-2 head.0 head.2.{1,3}", classes(2)),
    "time-first nn.Transformer": chosen("net.encoder.layers.{0,1}{.linear1.activation,} net.encoder", NONE),
    # Doubtful: the features lie in the head for age, though all heads read `net.6` and the labels are poses.
    "multi-task heads": chosen("net.{2,5,6} heads.{smiling,pose,age}.{1,3}", "`label_fn`, 3 classes"),
    "early exits": chosen("net.0.1", classes(1)),
    "SIREN with an eikonal loss": chosen("net.{0,1}", NONE),
}
