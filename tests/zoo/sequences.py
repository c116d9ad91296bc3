"""Text, audio and time series. No padded length is the batch size or a layer's width."""

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from tests.oracle import Truth, masked_mean
from tests.zoo.common import BATCH, COUNT, LABELS, Adam, Patterns, noise, seeded, setup

WORDS, STEPS = 40, 22
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 16}


def sentences(shortest=6, longest=11, seed=0):
    generator = seeded(seed)
    lengths = torch.randint(shortest, longest + 1, (COUNT,), generator=generator)
    return [torch.randint(3, WORDS, (length,), generator=generator) for length in lengths.tolist()]


def classified():
    return list(zip(sentences(), LABELS, strict=True))


def encoded(rows, side="right"):
    ids = pad_sequence(list(rows), batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def for_language_model(rows):
    batch = encoded(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def for_classifier(side):
    def collate(samples):
        rows, labels = zip(*samples, strict=True)
        return encoded(rows, side) | {"labels": torch.stack(labels)}

    return collate


def for_translation(samples):
    sources, targets = zip(*samples, strict=True)
    return encoded(sources) | {"labels": pad_sequence(list(targets), batch_first=True, padding_value=-100)}


def with_lengths(samples):
    rows, labels = zip(*samples, strict=True)
    return pad_sequence(list(rows), batch_first=True), torch.tensor([len(row) for row in rows]), torch.stack(labels)


def without_lengths(samples):
    return with_lengths(samples)[::2]


def real_mean(x, *masks):
    """The mean over the real positions of the mask that fits, also where batch and positions are folded."""
    if x.ndim == 2 and len(x) == BATCH:
        return x
    (mask,) = [mask for mask in masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
    return masked_mean(x.reshape(*mask.shape, -1), mask)


def by_attention_mask(x, batch):
    return real_mean(x, batch["attention_mask"])


def by_lengths(x, batch):
    return real_mean(x, torch.arange(batch[0].shape[1], device=x.device) < batch[1][:, None])


def text_truth(embedding):
    return Truth(pool=by_attention_mask, input=embedding, labels=lambda batch: batch["labels"])


class HuggingFace(Adam):
    def loss(self, batch):
        return self.net(**batch).loss


def llama():
    config = transformers.LlamaConfig(intermediate_size=44, num_key_value_heads=1, **SIZES, **TOKENS)
    return HuggingFace(transformers.LlamaForCausalLM(config))


def opt():
    """Its feed-forward layers see batch and tokens on one axis."""
    config = transformers.OPTConfig(ffn_dim=44, word_embed_proj_dim=32, num_labels=3, **SIZES, **TOKENS)
    return HuggingFace(transformers.OPTForSequenceClassification(config))


def gpt2_with_lora():
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(num_labels=3, **SIZES, **TOKENS))
    lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    return HuggingFace(get_peft_model(model, lora))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 44, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **TOKENS)
    return HuggingFace(transformers.T5ForConditionalGeneration(config))


def translations():
    """Every target is shorter than every source, so a tensor's length tells which mask is its own."""
    return list(zip(sentences(), sentences(2, 5, seed=1), strict=True))


def by_source_or_target(x, batch):
    return real_mean(x, batch["attention_mask"], batch["labels"] != -100)


T5_TRUTH = Truth(
    {"input-2": lambda seen, batch: by_source_or_target(seen["net.decoder.embed_tokens"], batch)},
    by_source_or_target,
    input="net.encoder.embed_tokens",
    # The decoder is a tower of its own only until its first cross-attention reads the source.
    inputs=Patterns({r"net\.decoder\.(embed_tokens|dropout|block\.0\.layer\.0(\..*)?)": "input-2"}),
)


def whisper():
    sizes = {"d_model": 20, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 28}
    audio = {"num_mel_bins": 10, "max_source_positions": STEPS // 2, "classifier_proj_size": 16}
    config = transformers.WhisperConfig(num_labels=3, **sizes, **audio)
    return HuggingFace(transformers.WhisperForAudioClassification(config))


def spectrograms():
    return [{"input_features": x, "labels": y} for x, y in zip(noise(10, STEPS), LABELS, strict=True)]


class SortedLSTM(Adam):
    """Sorts by length for packing, and restores the order before its head."""

    def __init__(self):
        super().__init__(nn.LSTM(16, 14, batch_first=True, bidirectional=True))
        self.embed = nn.Embedding(WORDS, 16, padding_idx=0)
        self.head = nn.Sequential(nn.Linear(28, 20), nn.Tanh(), nn.Linear(20, 3))

    def forward(self, ids, lengths):
        lengths, order = lengths.sort(descending=True, stable=True)
        _, (hidden, _) = self.net(pack_padded_sequence(self.embed(ids)[order], lengths.cpu(), batch_first=True))
        return self.head(torch.cat([hidden[0], hidden[1]], 1)[order.argsort()])

    def loss(self, batch):
        return F.cross_entropy(self(batch[0], batch[1]), batch[2])


def unsorted(packed, batch):
    order = batch[1].argsort(descending=True, stable=True)
    return by_lengths(pad_packed_sequence(packed, batch_first=True)[0][order.argsort()], batch)


SORTED_TRUTH = Truth(
    {
        "net": lambda seen, batch: unsorted(seen.raw("net")[0], batch),
        "net.input": lambda seen, batch: unsorted(seen.raw("net.input")[0][0], batch),
    },
    by_lengths,
    input="embed",
    labels=lambda batch: batch[2],
)


class UnpackedGRU(Adam):
    """Runs over the padding too, and reads its state at the last real step."""

    def __init__(self):
        super().__init__(nn.GRU(16, 20, num_layers=2, batch_first=True))
        self.project, self.head = nn.Sequential(nn.Linear(5, 16), nn.ReLU()), nn.Linear(20, 3)

    def forward(self, x, lengths):
        states, _ = self.net(self.project(x))
        return self.head(states[torch.arange(len(x)), lengths - 1])

    def loss(self, batch):
        x, lengths, y = batch
        return F.cross_entropy(self(x, lengths), y)


def recordings():
    return [(x[: len(row)], y) for x, row, y in zip(noise(11, 5), sentences(), LABELS, strict=True)]


class Bag(Adam):
    """The mask exists only inside `forward`."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(16, 20), nn.ReLU()))
        self.embed = nn.Embedding(WORDS, 16)
        self.head = nn.Sequential(nn.Linear(20, 28), nn.ReLU(), nn.Linear(28, 3))

    def forward(self, ids):
        mask = (ids != 0).unsqueeze(-1)
        return self.head((self.net(self.embed(ids)) * mask).sum(1) / mask.sum(1))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class TemporalBlock(nn.Module):
    def __init__(self, inputs, outputs, dilation=1, stride=1):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation)
        self.skip, self.act, self.stride = nn.Conv1d(inputs, outputs, 1, stride), nn.GELU(), stride

    def forward(self, x, mask):
        mask = mask[:, :: self.stride]
        return (self.act(self.conv(x)) + self.skip(x)) * mask[:, None], mask


class TCN(Adam):
    """Channels before time. The last block halves the length, and the mask with it."""

    def __init__(self):
        blocks = TemporalBlock(5, 16), TemporalBlock(16, 16, dilation=2), TemporalBlock(16, 20, stride=2)
        super().__init__(nn.ModuleList(blocks))
        self.head = nn.Linear(20, 3)

    def forward(self, x, mask):
        for block in self.net:
            x, mask = block(x, mask)
        return self.head(x.sum(2) / mask.sum(1, keepdim=True))

    def loss(self, batch):
        return F.cross_entropy(self(batch["signal"], batch["mask"]), batch["label"])


def signals():
    masks = torch.arange(STEPS) < torch.randint(7, STEPS + 1, (COUNT, 1), generator=seeded())
    samples = zip(noise(5, STEPS), masks, LABELS, strict=True)
    return [{"signal": x * mask, "mask": mask, "label": y} for x, mask, y in samples]


def channels_first(x, batch):
    return x if x.ndim == 2 else real_mean(x.transpose(1, 2), batch["mask"], batch["mask"][:, ::2])


class UnrolledCell(Adam):
    """Each time step is a call of its own: `net`, `net-2` and so on."""

    def __init__(self):
        super().__init__(nn.LSTMCell(5, 16))
        self.head = nn.Sequential(nn.Linear(16, 20), nn.ReLU(), nn.Linear(20, 3))

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.net(step, state)
        return self.head(state[0])

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


SETUPS = {
    "Llama language model": setup(llama, sentences, text_truth("net.model.embed_tokens"), for_language_model),
    "OPT classifier": setup(opt, classified, text_truth("net.model.decoder.embed_tokens"), for_classifier("right")),
    "GPT-2 with LoRA, left padding": setup(
        gpt2_with_lora, classified, text_truth("net.base_model.model.transformer.wte"), for_classifier("left")
    ),
    "T5 translation": setup(t5, translations, T5_TRUTH, for_translation),
    "Whisper encoder": setup(whisper, spectrograms, Truth(labels=lambda batch: batch["labels"], activation=F.gelu)),
    "LSTM that sorts by length": setup(SortedLSTM, classified, SORTED_TRUTH, with_lengths),
    "unpacked GRU with lengths": setup(
        UnpackedGRU,
        recordings,
        Truth(pool=by_lengths, input="output.input", labels=lambda batch: batch[2]),
        with_lengths,
    ),
    "bag of embeddings, inline mask": setup(
        Bag, classified, Truth(pool=lambda x, batch: real_mean(x, batch[0] != 0), input="embed"), without_lengths
    ),
    "masked TCN": setup(
        TCN, signals, Truth(pool=channels_first, input="output.input", labels=lambda batch: batch["label"])
    ),
    "unrolled LSTM cell": setup(UnrolledCell, lambda: (noise(7, 5), LABELS), Truth(input="output.input")),
}
