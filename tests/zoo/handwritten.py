"""Methods that people write by hand: generative models, conditioning, sets and unusual control flow."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.oracle import Truth
from tests.zoo.common import BATCH, COUNT, LABELS, Adam, Patterns, noise, seeded, setup
from tests.zoo.other import dense, table
from tests.zoo.sequences import WORDS, real_mean, recordings, sentences, translations
from tests.zoo.vision import convnet, images


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.codebook = nn.Embedding(30, 6)
        nn.init.normal_(self.codebook.weight, std=0.1)

    def forward(self, z):
        z = z.permute(0, 2, 3, 1)
        code = self.codebook(torch.cdist(z.reshape(-1, 6), self.codebook.weight).argmin(1)).view(z.shape)
        loss = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
        return loss, (z + (code - z).detach()).permute(0, 3, 1, 2)


class VQVAE(Adam):
    """The quantiser returns its loss first, and looks up ids that are no tokens."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 6, 4, 2, 1)))
        self.quantiser = Quantiser()
        self.decoder = nn.Sequential(nn.ConvTranspose2d(6, 8, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 3, 4, 2, 1))

    def loss(self, batch):
        commitment, code = self.quantiser(self.net(batch[0]))
        return F.mse_loss(self.decoder(code), batch[0]) + commitment


class FlowStep(nn.Module):
    """Its normalisation takes its first values from the first batch that it sees."""

    def __init__(self):
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.zeros(8))
        self.register_buffer("initialised", torch.tensor(False))
        self.coupling = dense(4, 8)

    def forward(self, x, log_det):
        if not self.initialised:
            self.shift.data, self.log_scale.data = -x.mean(0), -(x.std(0) + 1e-6).log()
            self.initialised.fill_(True)
        kept, moved = ((x + self.shift) * self.log_scale.exp()).chunk(2, 1)
        scale, shift = self.coupling(kept).chunk(2, 1)
        moved = moved * scale.tanh().exp() + shift
        return torch.cat([moved, kept], 1), log_det + self.log_scale.sum() + scale.tanh().sum(1)


class Flow(Adam):
    def __init__(self):
        super().__init__(nn.ModuleList(FlowStep() for _ in range(3)))

    def forward(self, x):
        log_det = x.new_zeros(len(x))
        for step in self.net:
            x, log_det = step(x, log_det)
        return torch.distributions.Normal(0, 1).log_prob(x).sum(1) + log_det

    def loss(self, batch):
        return -self(batch[0]).mean()


FLOW_ROWS = {
    f"net.{step}.coupling.activation{call}": lambda seen, _, step=step, then=then: then(
        seen[f"net.{step}.coupling"].chunk(2, 1)[0].tanh()
    )
    for step in range(3)
    for call, then in (("", torch.exp), ("-2", torch.clone))
}


class NeuralODE(Adam):
    """Three Runge-Kutta steps call one field twelve times."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 16), nn.Tanh()))
        self.field, self.head = nn.Sequential(nn.Linear(17, 20), nn.Softplus(), nn.Linear(20, 16)), nn.Linear(16, 3)

    def slope(self, t, h):
        return self.field(torch.cat([t.expand(len(h), 1), h], 1))

    def loss(self, batch):
        h, dt = self.net(batch[0]), 1 / 3
        for t in torch.arange(3, device=self.device) * dt:
            k1 = self.slope(t, h)
            k2 = self.slope(t + dt / 2, h + dt / 2 * k1)
            k3 = self.slope(t + dt / 2, h + dt / 2 * k2)
            h = h + dt / 6 * (k1 + 2 * k2 + 2 * k3 + self.slope(t + dt, h + dt * k3))
        return F.cross_entropy(self.head(h), batch[1])


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(16, 2, batch_first=True), nn.LayerNorm(16)
        self.feed = nn.Sequential(nn.Linear(16, 16), nn.ReLU())

    def forward(self, queries, keys, padding=None):
        h = self.norm(queries + self.attention(queries, keys, keys, key_padding_mask=padding)[0])
        return h + self.feed(h)


class SetTransformer(Adam):
    """Layers over the padded set alternate with layers over four inducing points, which have no padding."""

    def __init__(self):
        super().__init__(nn.Linear(5, 16))
        self.inducing, self.seed = nn.Parameter(torch.randn(1, 4, 16)), nn.Parameter(torch.randn(1, 1, 16))
        self.gather, self.spread, self.pool = AttentionBlock(), AttentionBlock(), AttentionBlock()
        self.head = nn.Linear(16, 3)

    def forward(self, x, padding):
        x = self.net(x)
        x = self.spread(x, self.gather(self.inducing.expand(len(x), -1, -1), x, padding))
        return self.head(self.pool(self.seed.expand(len(x), -1, -1), x, padding)[:, 0])

    def loss(self, batch):
        return F.cross_entropy(self(batch[0], batch[1]), batch[2])


def padded_sets(samples):
    sets, labels = zip(*samples, strict=True)
    padding = pad_sequence([torch.zeros(len(x), dtype=torch.bool) for x in sets], True, True)
    return pad_sequence(list(sets), batch_first=True), padding, torch.stack(labels)


def by_members(x, batch):
    return real_mean(x, ~batch[1]) if x.shape[:-1] == batch[1].shape else x


class FiLM(Adam):
    """The question is read first, and scales and shifts the image's maps."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU()))
        self.embed, self.gru = nn.Embedding(WORDS, 14, padding_idx=0), nn.GRU(14, 20, batch_first=True)
        self.film, self.convs = nn.Linear(20, 32), nn.ModuleList(nn.Conv2d(8, 8, 3, 1, 1) for _ in range(2))
        self.act, self.head = nn.ReLU(), nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), dense(8, 3))

    def forward(self, image, question):
        states, _ = self.gru(self.embed(question))
        film = self.film(states[torch.arange(len(states)), (question != 0).sum(1) - 1]).view(-1, 2, 2, 8, 1, 1)
        x = self.net(image)
        for number, conv in enumerate(self.convs):
            x = x + self.act(conv(x) * (1 + film[:, number, 0]) + film[:, number, 1])
        return self.head(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0], batch[1]), batch[2])


def by_words(x, batch):
    return real_mean(x, batch[1] != 0) if x.ndim == 3 else x


FILM_TRUTH = Truth(
    {"input-2": lambda seen, batch: by_words(seen["embed"], batch)},
    by_words,
    inputs=Patterns({"(gru|film).*": "input-2"}),
    labels=lambda batch: batch[2],
)


class Translator(Adam):
    """Time comes first, in the batch too."""

    def __init__(self):
        super().__init__(nn.Transformer(16, 2, 2, 1, 28))
        self.source, self.target = nn.Embedding(WORDS, 16), nn.Embedding(WORDS, 16)
        self.positions, self.generator = nn.Parameter(torch.randn(14, 1, 16) / 4), nn.Linear(16, WORDS)

    def loss(self, batch):
        source, given, wanted = batch[0], batch[1][:-1], batch[1][1:]
        out = self.net(
            self.source(source) * 4 + self.positions[: len(source)],
            self.target(given) * 4 + self.positions[: len(given)],
            tgt_mask=given.new_ones(len(given), len(given), dtype=torch.bool).triu(1),
            src_key_padding_mask=(source == 0).T,
            tgt_key_padding_mask=(given == 0).T,
            memory_key_padding_mask=(source == 0).T,
        )
        return F.cross_entropy(self.generator(out).flatten(0, 1), wanted.flatten(), ignore_index=0)


def by_time_first(x, batch):
    return real_mean(x.transpose(0, 1), batch[0].T != 0, batch[1][:-1].T != 0)


class MultiTask(Adam):
    """One class, one flag and one amount, with learned weights. No field has a usual name."""

    def __init__(self):
        super().__init__(convnet())
        self.heads = nn.ModuleDict({"smiling": dense(16, 1), "pose": dense(16, 3), "age": dense(16, 1)})
        self.log_variances = nn.Parameter(torch.zeros(3))

    def loss(self, batch):
        features, wanted = self.net(batch["image"]), batch["attributes"]
        out = {task: head(features) for task, head in self.heads.items()}
        smiling = F.binary_cross_entropy_with_logits(out["smiling"][:, 0], wanted["smiling"].float())
        age = F.l1_loss(out["age"][:, 0], wanted["age"] / 50)
        each = torch.stack([smiling, F.cross_entropy(out["pose"], wanted["pose"]), age])
        return (each * (-self.log_variances).exp() + self.log_variances).sum()


def faces():
    samples = enumerate(zip(*images()(), strict=True))
    return [{"image": x, "attributes": {"smiling": n % 2, "pose": y, "age": 20 + n % 17}} for n, (x, y) in samples]


def pose(batch):
    return batch["attributes"]["pose"]


class EarlyExit(Adam):
    """Trains every exit on every sample. In validation, a sample leaves at its first confident exit."""

    def __init__(self):
        super().__init__(nn.ModuleList(nn.Sequential(nn.Linear(n, 20), nn.ReLU()) for n in (8, 20, 20)))
        self.exits = nn.ModuleList(nn.Linear(20, 3) for _ in self.net)

    def loss(self, batch):
        (x, y), total = batch, 0
        for block, head in zip(self.net, self.exits, strict=True):
            x = block(x)
            total = total + F.cross_entropy(head(x), y)
        return total

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits, waiting = x.new_zeros(len(x), 3), torch.arange(len(x), device=x.device)
        for block, head in zip(self.net, self.exits, strict=True):
            x = block(x)
            logits[waiting] = head(x)
            unsure = logits[waiting].softmax(1).amax(1) < 0.5
            x, waiting = x[unsure], waiting[unsure]
        self.log("val_loss", F.cross_entropy(logits, y))


class SineLayer(nn.Linear):
    def forward(self, x):
        return torch.sin(30 * super().forward(x))


class Siren(Adam):
    """A sample is a point and its signed distance. The loss needs the gradient by the point, in validation too."""

    def __init__(self):
        super().__init__(nn.Sequential(SineLayer(3, 28), SineLayer(28, 28), nn.Linear(28, 1)))
        nn.init.uniform_(self.net[1].weight, -0.015, 0.015)

    @torch.enable_grad()
    def loss(self, batch):
        points = batch["coords"].clone().requires_grad_()
        distance = self.net(points)
        (normals,) = torch.autograd.grad(distance.sum(), points, create_graph=True)
        return F.l1_loss(distance, batch["sdf"]) + 0.1 * (normals.norm(dim=1) - 1).abs().mean()


def sphere():
    return [{"coords": x, "sdf": x.norm()[None] - 0.5} for x in torch.rand(COUNT, 3, generator=seeded()) * 2 - 1]


SETUPS = {
    "VQ-VAE": setup(VQVAE, images(), Truth(pool=lambda x, _: x.reshape(BATCH, -1))),
    "normalising flow": setup(Flow, lambda: (noise(8),), Truth(rows=FLOW_ROWS, input="output.input")),
    "neural ODE": setup(NeuralODE, table, Truth()),
    "set transformer": setup(SetTransformer, recordings, Truth(pool=by_members, labels=lambda b: b[2]), padded_sets),
    "FiLM": setup(FiLM, lambda: (noise(3, 16, 16), pad_sequence(sentences(), True), LABELS), FILM_TRUTH),
    "time-first nn.Transformer": setup(
        Translator,
        translations,
        Truth(pool=by_time_first, input="source"),
        lambda samples: tuple(pad_sequence(list(side)) for side in zip(*samples, strict=True)),
    ),
    # A field of another name is not taken for labels, even as the target of a cross-entropy.
    "multi-task heads": setup(MultiTask, faces, Truth(labels=pose), options={"label_fn": pose}),
    "early exits": setup(
        EarlyExit, table, Truth(input="net.0.input"), warns="net.1.1, net.2.1 cannot be measured: it gets only"
    ),
    "SIREN with an eikonal loss": setup(Siren, sphere, Truth(), trainer={"inference_mode": False}),
}
