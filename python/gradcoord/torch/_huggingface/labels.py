"""What a batch's labels say that a Hugging Face model's loss will be a mean of.

This is a forecast. Neither a model's name nor its signature settles the matter: GPT-2 shifts its
labels and BartForCausalLM does not. The loss's graph has the last word.
"""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

from gradcoord.torch._internals.reductions import Number

Inputs: TypeAlias = Mapping[str, Any]
Weights: TypeAlias = Number | Mapping[str, Number]

_IGNORED = -100
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_POSITIONS = ("start_positions", "end_positions")
_SENTENCE_LABELS = ("next_sentence_label", "sentence_order_label")
# PEFT's methods that put their virtual tokens in the cache, and not before the labels.
_CACHED_PROMPTS = ("PREFIX_TUNING", "CARTRIDGE")


class Labels:
    """Counts for one model, which no engine or compiler wraps. It never waits for a device."""

    def __init__(self, model: nn.Module, *, smoothed: bool) -> None:
        """`smoothed`: the Trainer's label smoother computes the loss, and not the model."""
        peft = getattr(model, "active_peft_config", None)
        self._has_prompt = getattr(peft, "is_prompt_learning", False) and (
            getattr(peft, "peft_type", None) not in _CACHED_PROMPTS
        )
        self._model = model = unwrap_peft_model(model)  # type: ignore[no-untyped-call]
        self._smoothed = smoothed
        self.name = type(model).__name__
        self.shifts = self.name in _CAUSAL_MODELS if smoothed else _shifts_labels(model)

    def count(self, inputs: Inputs) -> Weights:
        """With no labels, it counts the rows. Two cross-entropies get a weight each, in order."""
        if all(isinstance(inputs.get(key), Tensor) for key in (*_POSITIONS, "input_ids")):
            length = inputs["input_ids"].shape[-1]  # An answer beyond it is ignored.
            return {key: (inputs[key] < length).sum() for key in _POSITIONS}
        if not isinstance(labels := inputs.get("labels"), Tensor):
            return count_rows(inputs)
        are_tokens = labels.dim() > 1 and not labels.is_floating_point()
        if isinstance(inputs.get("shift_labels"), Tensor) and not self._smoothed:
            labels = inputs["shift_labels"]
        elif are_tokens and self.shifts and not self._has_prompt:
            labels = labels[..., 1:]  # With a prompt, a virtual token predicts the first label.
        count = (labels != _IGNORED).sum()
        for key in _SENTENCE_LABELS:
            if isinstance(inputs.get(key), Tensor):
                return {"labels": count, key: (inputs[key] != _IGNORED).sum()}
        return count

    def are_certain(self, inputs: Inputs) -> bool:
        """Whether the model's code is known to divide by `count`, so that nothing need show it."""
        if not any(isinstance(inputs.get(key), Tensor) for key in ("labels", *_POSITIONS)):
            return False
        if not type(self._model).forward.__module__.startswith(("transformers.", "liger_kernel.")):
            return False
        if self.name.endswith("ForCTC"):
            return False
        return not self.shifts or _uses_shared_loss(self._model)


def count_rows(inputs: Inputs) -> int:
    return next((len(v) for v in inputs.values() if isinstance(v, Tensor) and v.dim() > 0), 1)


def _shifts_labels(model: nn.Module) -> bool:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    return LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss or any(
        base.__name__ in _CAUSAL_MODELS for base in type(model).__mro__
    )


def _uses_shared_loss(model: nn.Module) -> bool:
    forwards = (vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base))
    return any("loss_function" in inspect.unwrap(each).__code__.co_names for each in forwards)
