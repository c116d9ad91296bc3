"""The anisotropy of GPT-2 and BERT by depth, on a text file with one paragraph a line. It downloads both."""

import re
import sys
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_geom import measure

# The layers that give hidden states 0, 3, 6, 9, 11 and 12.
LAYERS = {
    "openai-community/gpt2": ["drop", "h.2", "h.5", "h.8", "h.10", "ln_f"],
    "google-bert/bert-base-cased": ["embeddings", *(f"encoder.layer.{k}" for k in (2, 5, 8, 10, 11))],
}


def anisotropy(name: str, sentences: list[str]) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = DataLoader(sentences, 16, collate_fn=lambda batch: tokenizer(batch, padding=True, return_tensors="pt"))
    snapshot = measure(
        AutoModel.from_pretrained(name), texts, layers=LAYERS[name], points="tokens", metrics="mean_cosine"
    )
    return [snapshot.scalars[layer]["mean_cosine"] for layer in LAYERS[name]]


if __name__ == "__main__":
    found = re.findall(r"[A-Z][^.=\n]+\.", Path(sys.argv[1]).read_text(encoding="utf-8"))
    usable = [sentence for sentence in found if 5 <= len(sentence.split()) <= 30 and "<unk>" not in sentence]
    for model in LAYERS:
        print(model, *(f"{value:.3f}" for value in anisotropy(model, usable[:: max(1, len(usable) // 256)])))
