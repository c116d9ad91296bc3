"""Published architectures, built from the parts that their libraries offer."""

from dataclasses import replace
from functools import partial

import torch
import transformers
from pytorch_metric_learning import losses, miners, samplers
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.models.mlp_mixer import MlpMixer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINEConv, global_add_pool, global_mean_pool
from torchvision.models import DenseNet
from torchvision.models.googlenet import BasicConv2d, Inception
from torchvision.models.video.resnet import BasicBlock, Conv2Plus1D

from tests.models import loader
from tests.oracle import Truth
from tests.zoo.common import BATCH, COUNT, LABELS, Adam, noise, seeded, setup, unfolded
from tests.zoo.other import dense
from tests.zoo.sequences import (
    SIZES,
    TOKENS,
    HuggingFace,
    by_attention_mask,
    encoded,
    sentences,
    text_truth,
)
from tests.zoo.vision import convnet, images

MASK_TOKEN = 2


def densenet():
    """Each layer gets a list of all earlier maps, and recomputes their concatenation for the backward pass."""
    return Adam(DenseNet(4, (2, 2), 8, bn_size=2, drop_rate=0.1, num_classes=3, memory_efficient=True))


class AuxiliaryHead(Adam):
    """The second head runs only in training, where `forward` returns a pair."""

    def __init__(self):
        super().__init__(nn.Sequential(BasicConv2d(3, 8, kernel_size=3, stride=2), Inception(8, 4, 4, 8, 2, 4, 4)))
        self.top = nn.Sequential(nn.MaxPool2d(2), Inception(20, 8, 4, 8, 2, 4, 8), nn.AdaptiveAvgPool2d(1))
        self.aux = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(80, 16), nn.ReLU(), nn.Linear(16, 3))
        self.dropout, self.fc = nn.Dropout(0.2), nn.Linear(28, 3)

    def forward(self, x):
        middle = self.net(x)
        logits = self.fc(self.dropout(self.top(middle).flatten(1)))
        return (logits, self.aux(middle)) if self.training else logits

    def loss(self, batch):
        x, y = batch
        if not self.training:
            return F.cross_entropy(self(x), y)
        logits, auxiliary = self(x)
        return F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(auxiliary, y)


class Mixer(Adam):
    """Has no validation data, and its step mixes or cuts the images in place."""

    def __init__(self):
        super().__init__(MlpMixer(3, img_size=16, patch_size=4, num_blocks=2, embed_dim=20, drop_path_rate=0.2))
        self.mixup, self.criterion = Mixup(0.8, cutmix_alpha=1.0, num_classes=3), SoftTargetCrossEntropy()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, soft = self.mixup(*batch)
        return self.criterion(self(x), soft)


class MultiClip(Adam):
    """A video is two clips, whose predictions are averaged."""

    def __init__(self):
        stem = nn.Conv3d(3, 8, (1, 3, 3), (1, 2, 2), (0, 1, 1)), nn.BatchNorm3d(8), nn.ReLU(inplace=True)
        blocks = BasicBlock(8, 8, Conv2Plus1D), BasicBlock(8, 8, Conv2Plus1D)
        super().__init__(nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 3)))

    def loss(self, batch):
        video = batch["video"]
        logits = self.net(video.flatten(0, 1)).unflatten(0, video.shape[:2])
        return F.cross_entropy(logits.mean(1), batch["label"])


def videos():
    samples = enumerate(zip(noise(2, 3, 4, 10, 10), LABELS, strict=True))
    return [{"video": x, "video_index": number, "label": y} for number, (x, y) in samples]


def albert():
    """One layer, called three times."""
    sizes = SIZES | {"num_hidden_layers": 3, "embedding_size": 20, "intermediate_size": 44}
    return HuggingFace(transformers.AlbertForMaskedLM(transformers.AlbertConfig(**sizes, **TOKENS)))


def for_masked_words(rows):
    batch = encoded(rows)
    ids = batch["input_ids"]
    hidden = (ids != 0) & ((ids + torch.arange(ids.shape[1])) % 4 == 0)
    return batch | {"input_ids": ids.masked_fill(hidden, MASK_TOKEN), "labels": ids.masked_fill(~hidden, -100)}


def mamba():
    config = transformers.MambaConfig(hidden_size=20, state_size=4, num_hidden_layers=2, use_cache=False, **TOKENS)
    return HuggingFace(transformers.MambaForCausalLM(config))


def left_padded(rows):
    batch = encoded(rows, "left")
    return batch | {"labels": pad_sequence(rows, batch_first=True, padding_value=-100, padding_side="left")}


def inside_mixers():
    """The rows of Mamba's three functional activations: of its convolution, of its step size and of its gate."""

    def rows(mixer, number, seen, batch):
        step = seen.model.get_submodule(mixer).dt_proj
        hidden = (
            seen[f"{mixer}.x_proj.input"],
            F.softplus(F.linear(seen[f"{mixer}.x_proj"][..., : step.in_features], step.weight, step.bias)).detach(),
            F.silu(seen[f"{mixer}.in_proj"].chunk(2, -1)[1]),
        )
        return by_attention_mask(hidden[number], batch)

    names = ("in_proj.activation", "x_proj.activation", "x_proj.activation-2")
    mixers = [f"net.backbone.layers.{block}.mixer" for block in (0, 1)]
    return {f"{mixer}.{name}": partial(rows, mixer, number) for mixer in mixers for number, name in enumerate(names)}


def time_on_either_axis(x, batch):
    return by_attention_mask(x if x.shape[1] == batch["input_ids"].shape[1] else x.transpose(1, 2), batch)


def deberta():
    """The targets of its cross-entropies are positions in the text, and no classes."""
    relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False}
    config = transformers.DebertaV2Config(intermediate_size=44, **relative, **SIZES, **TOKENS)
    return HuggingFace(transformers.DebertaV2ForQuestionAnswering(config))


def for_answers(rows):
    start = torch.stack([row[:4].argmax() for row in rows])
    return encoded(rows) | {"start_positions": start, "end_positions": start + torch.stack([r[0] % 3 for r in rows])}


def masked_autoencoder():
    """The encoder sees a shuffled quarter of the patches. The data set draws which."""
    encoder = {"hidden_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 28}
    decoder = {f"decoder_{name}": size for name, size in (encoder | {"num_hidden_layers": 1}).items()}
    config = transformers.ViTMAEConfig(image_size=16, patch_size=4, **encoder, **decoder)
    return HuggingFace(transformers.ViTMAEForPreTraining(config))


def masked_images():
    draws = torch.rand(COUNT, 16, generator=seeded(1))
    return [{"pixel_values": x, "noise": draw} for x, draw in zip(noise(3, 16, 16), draws, strict=True)]


def patch_tst():
    """Folds the channels into the batch. Its mask marks missing readings, and no padding."""
    series = {"num_input_channels": 3, "context_length": 28, "prediction_length": 5}
    sizes = {"d_model": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "ffn_dim": 20}
    config = transformers.PatchTSTConfig(patch_length=4, patch_stride=4, **series, **sizes)
    return HuggingFace(transformers.PatchTSTForPrediction(config))


def readings():
    observed = (torch.rand(COUNT, 28, 3, generator=seeded(1)) > 0.1).float()
    return [
        {"past_values": x[:28] * mask, "past_observed_mask": mask, "future_values": x[28:]}
        for x, mask in zip(noise(33, 3).cumsum(1) / 4, observed, strict=True)
    ]


class VirtualNodeGIN(Adam):
    """Atoms and bonds are ids. Layers over nodes alternate with layers over graphs."""

    def __init__(self):
        def mlp():
            return nn.Sequential(nn.Linear(16, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 16))

        super().__init__(nn.ModuleList(GINEConv(mlp(), train_eps=True) for _ in range(2)))
        self.atoms, self.bonds, self.virtual = nn.Embedding(30, 16), nn.Embedding(4, 16), nn.Embedding(1, 16)
        self.update, self.head = mlp(), nn.Linear(16, 3)

    def forward(self, graphs):
        x, bonds = self.atoms(graphs.x), self.bonds(graphs.edge_attr)
        virtual = self.virtual(graphs.x.new_zeros(graphs.num_graphs))
        x = self.net[0](x + virtual[graphs.batch], graphs.edge_index, bonds).relu()
        virtual = self.update(global_add_pool(x, graphs.batch) + virtual)
        x = self.net[1](x + virtual[graphs.batch], graphs.edge_index, bonds)
        return self.head(global_mean_pool(x, graphs.batch))

    def loss(self, batch):
        return F.cross_entropy(self(batch), batch.y)


def molecules():
    def ring(atoms, label):
        edges = torch.stack([torch.arange(len(atoms)), torch.arange(len(atoms)).roll(1)])
        return Data(atoms % 30, torch.cat([edges, edges.flip(0)], 1), (atoms % 4).repeat(2), label[None])

    return [ring(atoms, label) for atoms, label in zip(sentences(), LABELS, strict=True)]


def by_graph(x, batch):
    owners = {batch.num_nodes: batch.batch, batch.num_edges: batch.batch[batch.edge_index[0]]}
    return x if len(x) == BATCH else global_mean_pool(x, owners[len(x)])


class MinedTriplets(Adam):
    def __init__(self):
        super().__init__(convnet())
        self.embedder, self.criterion = dense(16, 10), losses.TripletMarginLoss(0.2)
        self.miner = miners.TripletMarginMiner(0.2, type_of_triplets="semihard")

    def loss(self, batch):
        embeddings = F.normalize(self.embedder(self.net(batch[0])))
        return self.criterion(embeddings, batch[1], self.miner(embeddings, batch[1]))


def balanced_batches():
    sampler = samplers.MPerClassSampler(LABELS, 4, BATCH, length_before_new_iter=COUNT)
    return loader(images()(), BATCH, sampler=sampler), loader(images()(), BATCH)


SETUPS = {
    "DenseNet with checkpointing": setup(densenet, images(), Truth()),
    "Inception with an auxiliary head": setup(AuxiliaryHead, images(), Truth()),
    # Mixup needs an even number of samples, which a trial batch does not have.
    "MLP-Mixer with CutMix": replace(
        setup(Mixer, images(), Truth(step=lambda model, batch: model(batch[0]))),
        data=lambda: (loader(images()(), BATCH, shuffle=True),),
    ),
    "R(2+1)D on two clips": setup(MultiClip, videos, Truth(pool=unfolded, labels=lambda batch: batch["label"])),
    "ALBERT masked language model": setup(
        albert, sentences, text_truth("net.albert.embeddings.word_embeddings"), for_masked_words
    ),
    "Mamba, left padding": setup(
        mamba, sentences, Truth(inside_mixers(), time_on_either_axis, "net.backbone.embeddings"), left_padded
    ),
    "DeBERTa question answering": setup(
        deberta, sentences, text_truth("net.deberta.embeddings.word_embeddings"), for_answers
    ),
    "masked autoencoder": setup(masked_autoencoder, masked_images, Truth()),
    "PatchTST with missing readings": setup(patch_tst, readings, Truth(pool=unfolded)),
    "GIN with a virtual node": setup(
        VirtualNodeGIN,
        molecules,
        Truth(pool=by_graph, input="atoms", labels=lambda batch: batch.y),
        Batch.from_data_list,
    ),
    "mined triplets": replace(setup(MinedTriplets, images(), Truth()), data=balanced_batches),
}
