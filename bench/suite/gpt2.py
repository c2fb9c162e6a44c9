"""GPT-2 and its text, for gradients like those of real training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.utils.logging import disable_progress_bar

SMALL, DISTILLED = "openai-community/gpt2", "distilbert/distilgpt2"
LAYERS = {SMALL: 12, DISTILLED: 6}
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
MANUAL = Path(__file__).resolve().parents[2] / "docs"


def is_cached(name: str) -> bool:
    return all(isinstance(try_to_load_from_cache(name, file), str) for file in FILES)


def fetch(name: str) -> str | None:
    """Puts the model into the Hugging Face cache, or says why it could not."""
    try:
        if not is_cached(name):
            snapshot_download(name, allow_patterns=FILES)
    except Exception as error:  # The hub's errors have no narrower base.
        return f"pretrained weights, since {name} could not be fetched ({type(error).__name__})"
    return None if is_cached(name) else f"pretrained weights, since {name} is not in the cache"


@dataclass(frozen=True)
class Subject:
    """A model with dropout off, and tokens for it."""

    model: nn.Module
    tokens: Tensor

    @classmethod
    def load(cls, name: str, count: int) -> Self:
        """The pretrained model and this project's manual; or if it is not cached, random ones."""
        if not is_cached(name):
            torch.manual_seed(1)
            config = GPT2Config(n_layer=LAYERS[name])
            untrained: nn.Module = GPT2LMHeadModel(config)
            return cls(untrained.eval(), torch.randint(config.vocab_size, (count,)))
        disable_progress_bar()  # type: ignore[no-untyped-call]
        model = GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32, local_files_only=True)
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
        text = "".join(page.read_text(encoding="utf-8") for page in sorted(MANUAL.rglob("*.md")))
        return cls(model, torch.tensor(tokenizer.encode(text, verbose=False)[:count]))


def loss_of(model: nn.Module, rows: Tensor, reduction: str) -> Tensor:
    """Of predicting each row's tokens after its first."""
    logits = model(input_ids=rows[:, :-1], use_cache=False).logits
    targets = rows[:, 1:].flatten()
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction=reduction)
