"""The runs that `release_2/` and `release_3/` store. Their data are exact fractions, and so the same on any machine."""

import torch
from torch.utils.data import IterableDataset

from tests import models as m


def samples(shift=0):
    labels = torch.arange(48) % 3
    return (torch.arange(384.0).view(48, 8) + shift) * 37 % 101 / 32 + labels[:, None], labels


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*samples(), strict=True)


class Forgetful(m.Plain):
    """Its first layer is missing from the optimiser, which is a finding."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.net.drop.p = 0

    def configure_optimizers(self):
        return torch.optim.SGD([p for name, p in self.named_parameters() if "fc1" not in name], 0.05)


OPTIONS = {"layers": "net.relu2", "report": False, "strict": True}
FITS = {
    "indexed": lambda: (
        (m.loader(samples(5), 2), m.loader(samples())),
        {"random_baseline": True, "extra_probes": {"train": "train"}},
    ),
    "stream": lambda: ((m.loader(Stream(), 2),), {}),
}


def padded_texts(batch_size=12):
    def collate(indices):
        rows = [(k + (1 + k // 5) * torch.arange(3 + k % 7) ** 2) % 29 + 1 for k in indices]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor(indices) % 3}

    return m.loader(list(range(48)), batch_size, collate_fn=collate)


class Configured(m.Plain):
    def __init__(self, callbacks):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.callbacks = callbacks

    def configure_callbacks(self):
        return self.callbacks


def spoilt_splits():
    """Samples with a wrong label, a duplicate and a leak."""
    (x, y), (other, _) = samples(), samples(5)
    x[1], y[1], y[2], other[3] = x[4], y[4], 0, x[6]
    return {"train": m.loader((x, y)), "test": m.loader((other, samples()[1]))}


def hugging_face_trainer(folder, **arguments):
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

    set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=30, num_labels=3, max_position_embeddings=8, **sizes))
    rows = [{"input_ids": [(k + (1 + k // 5) * n * n) % 29 + 1 for n in range(6)], "labels": k % 3} for k in range(32)]
    usual = {"num_train_epochs": 3, "learning_rate": 0.01, "save_strategy": "epoch", "optim": "sgd"}
    quiet = {"report_to": "none", "use_cpu": True, "disable_tqdm": True}
    return Trainer(model, TrainingArguments(folder, **usual | quiet | arguments), None, rows, rows)
