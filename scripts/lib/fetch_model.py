"""Puts the model that examples/finetune.py is tested on into the Hugging Face cache."""

from huggingface_hub import snapshot_download, try_to_load_from_cache

MODEL = "distilbert/distilgpt2"
FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]

if not all(isinstance(try_to_load_from_cache(MODEL, name), str) for name in FILES):
    snapshot_download(MODEL, allow_patterns=FILES)
