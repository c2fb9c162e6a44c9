"""Finds what a Hugging Face model's mean loss is a mean of.

Neither a model's name nor its signature settles that: GPT-2 shifts its labels and BartForCausalLM
does not, and T5 accepts `num_items_in_batch` and ignores it. So the labels give an expected count,
and the loss's own cross-entropy has the last word wherever autograd shows it.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

from gradcoord import ArgumentError
from gradcoord.torch._internals.autograd import CrossEntropy, cross_entropy_of, made_scalar

_IGNORED = -100
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_REMEDY = "Override the trainer's loss_weight(inputs) to return what the loss is divided by."


def count_items(
    model: nn.Module, inputs: Mapping[str, Any], *, smoothed: bool, compiled: bool
) -> int:
    """Counts the labels that the loss should cover or, with no labels, the rows.

    `smoothed`: the Trainer's label smoother computes the loss, not the model.
    `compiled`: the loss is inside a compiled graph, where `confirm_weight` cannot see it.
    """
    model = unwrap_peft_model(model)  # type: ignore[no-untyped-call]
    name = type(model).__name__
    if name.endswith("ForCTC"):
        raise ArgumentError(f"the CTC loss of {name} is not a mean over its labels. {_REMEDY}")

    labels = inputs.get("labels")
    if not isinstance(labels, Tensor):
        return _count_rows(inputs)
    if smoothed:
        labels = labels[..., 1:] if name in _CAUSAL_MODELS else labels
    elif isinstance(inputs.get("shift_labels"), Tensor):
        labels = inputs["shift_labels"]
    elif _shifts_labels(model):
        if compiled and not _uses_shared_loss(model):
            raise ArgumentError(
                f"{name} has a loss of its own, and once it is compiled nothing shows whether "
                f"that shifts the labels. {_REMEDY}"
            )
        labels = labels[..., 1:]
    return labels.numel() if labels.is_floating_point() else int((labels != _IGNORED).sum())


def _shifts_labels(model: nn.Module) -> bool:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    return LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss or any(
        base.__name__ in _CAUSAL_MODELS for base in type(model).__mro__
    )


def _uses_shared_loss(model: nn.Module) -> bool:
    forwards = (vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base))
    return any("loss_function" in inspect.unwrap(each).__code__.co_names for each in forwards)


def _count_rows(inputs: Mapping[str, Any]) -> int:
    for value in inputs.values():
        if isinstance(value, Tensor) and value.dim() > 0:
            return len(value)
    raise ArgumentError(f"the batch has no tensor to count, only {sorted(inputs)}. {_REMEDY}")


def confirm_weight(loss: Tensor, expected: float) -> float:
    """Returns the denominator of `loss`, or raises ArgumentError if that is in doubt."""
    entropies, other_terms = _terms(loss)
    sizes = sorted({entropy.size for entropy in entropies})
    if len(entropies) == 1 and not entropies[0].is_mean and cross_entropy_of(loss.grad_fn):
        raise ArgumentError("the loss is a sum: return the mean, or divide by num_items_in_batch")
    if not sizes or expected in sizes:
        return expected
    if len(sizes) == 1 and not other_terms and all(entropy.is_mean for entropy in entropies):
        return sizes[0]
    raise ArgumentError(
        f"the batch seems to hold {expected:g} items, but the loss's cross-entropy covers "
        f"{' and '.join(f'{size:g}' for size in sizes)}. {_REMEDY}"
    )


def _terms(loss: Tensor) -> tuple[list[CrossEntropy], bool]:
    """Follows the scalars that make up `loss`. Says also if any is not a cross-entropy."""
    entropies, other_terms = [], False
    pending = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if (entropy := cross_entropy_of(node)) is not None:
            entropies.append(entropy)
            continue
        scalars = {
            source
            for source, output in node.next_functions
            if source is not None and made_scalar(source, output)
        }
        other_terms |= not scalars
        pending.extend(scalars - seen)
        seen |= scalars
    return entropies, other_terms
