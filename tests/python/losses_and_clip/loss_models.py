"""A tiny transformer with three objectives, on padded or packed batches, and its reference."""

import torch
from torch import nn
from torch.nn import functional

from gradcoord.torch import losses

CLASSES, WIDTH, LONGEST = 11, 8, 9
SMOOTHING = 0.1
OBJECTIVES = ["decoder", "pooled", "encoder-decoder"]
# Each rank's examples as (source length, target length). The last rank has no tokens.
SIZES = [[(3, 9), (7, 1), (0, 0), (5, 6), (2, 4)], [(4, 2)], [(0, 0)]]


def examples():
    """For each rank, a list of (source, tokens, labels, sequence label, sample weight)."""
    random = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randint(CLASSES, shape, generator=random)

    def example(source, length):
        tokens = draw(length)
        labels = tokens.masked_fill(torch.arange(length) == 3, -100)
        return draw(source), tokens, labels, draw(), 0.25 + draw() / 8

    return [[example(*size) for size in sizes] for sizes in SIZES]


def class_weights(dtype=torch.float32):
    return 0.5 + torch.arange(CLASSES, dtype=dtype) / 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key_value = nn.Linear(WIDTH, 2 * WIDTH, bias=False)

    def forward(self, states, context, mask):
        parts = (self.query(states), *self.key_value(context).chunk(2, -1))
        mixed = functional.scaled_dot_product_attention(*(p.unsqueeze(1) for p in parts), mask)
        return states + mixed.squeeze(1).tanh()


class Side:
    """The sources or the targets of a batch. A packed batch is one row."""

    def __init__(self, sequences, packed):
        self.packing = self.visible = None
        lengths = [len(each) for each in sequences]
        if packed:
            self.packing = losses.Packing(lengths, shape=(1, sum(lengths)))
            self.positions = self.packing.position_ids()
        else:
            self.positions = torch.arange(LONGEST).expand(len(lengths), -1)
            self.visible = self.positions < torch.tensor(lengths)[:, None]
        self.tokens = self.lay_out(sequences)

    def lay_out(self, sequences):
        if self.packing:
            return torch.cat(sequences)[None]
        return torch.stack([functional.pad(each, (0, LONGEST - len(each))) for each in sequences])

    def self_mask(self, causal):
        if self.packing:
            return self.packing.attention_mask(causal=causal)
        mask = self.cross_mask(self).expand(-1, -1, LONGEST, -1)
        return mask.tril() if causal else mask

    def cross_mask(self, source):
        if self.packing:
            return self.packing.cross_attention_mask(source.packing)
        return source.visible[:, None, None]


class Model(nn.Module):
    def __init__(self, objective):
        super().__init__()
        torch.manual_seed(0)
        self.objective = objective
        self.embedding, self.places = nn.Embedding(CLASSES, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.attention, self.head = Attention(), nn.Linear(WIDTH, CLASSES)
        if objective == "decoder":
            self.head.weight = self.embedding.weight
        if objective == "encoder-decoder":
            self.encoder, self.cross = Attention(), Attention()

    def attend(self, layer, side, causal):
        states = self.embedding(side.tokens) + self.places(side.positions)
        return layer(states, states, side.self_mask(causal))

    def forward(self, batch, packed):
        sources, tokens, labels, classes, weights = zip(*batch, strict=True)
        side = Side(tokens, packed)
        hidden = self.attend(self.attention, side, causal=self.objective != "pooled")
        options = {"class_weights": class_weights(), "smoothing": SMOOTHING}
        if self.objective == "pooled":
            pooled, valid = losses.pool(hidden, visible=side.visible, packing=side.packing)
            options.update(valid=valid, sample_weights=torch.stack(weights))
            return losses.cross_entropy(self.head(pooled), torch.stack(classes), **options)
        if self.objective == "encoder-decoder":
            source = Side(sources, packed)
            memory = self.attend(self.encoder, source, causal=False)
            hidden = self.cross(hidden, memory, side.cross_mask(source))
        weights = torch.stack(weights)
        return losses.causal_cross_entropy(
            hidden,
            self.head,
            side.lay_out(labels),
            packing=side.packing,
            valid=side.visible,
            shift=self.objective == "decoder",
            sample_weights=weights[side.packing.document_ids()] if packed else weights,
            chunk_rows=4,
            **options,
        )


def reference(objective, max_norm):
    """Loss, norm and clipped gradients in float64, one example at a time, with torch alone."""
    model = Model(objective).double()

    def embed(tokens):
        return model.embedding.weight[tokens] + model.places.weight[: len(tokens)]

    def attend(layer, states, context, causal=False):
        keys, values = layer.key_value(context).chunk(2, -1)
        scores = layer.query(states) @ keys.T / WIDTH**0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return states + (scores.softmax(-1) @ values).tanh()

    total = weight = count = 0
    weights = class_weights(torch.float64)
    for source, tokens, labels, label, sample in (e for rank in examples() for e in rank):
        if len(tokens) == 0:
            continue
        hidden = attend(model.attention, embed(tokens), embed(tokens), objective != "pooled")
        if objective == "decoder":
            hidden, labels = hidden[:-1], labels[1:]
        elif objective == "pooled":
            hidden, labels = hidden.mean(0, keepdim=True), label[None]
        else:
            memory = attend(model.encoder, embed(source), embed(source))
            hidden = attend(model.cross, hidden, memory)
        total += sample.double() * functional.cross_entropy(
            model.head(hidden), labels, weights, reduction="sum", label_smoothing=SMOOTHING
        )
        weight += sample.double() * weights[labels[labels != -100]].sum()
        count += int((labels != -100).sum())
    (total / weight).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return (total / weight).item(), norm.item(), count, gradients


def allocations(run):
    """The bytes that torch's allocator gave, or as negative numbers took back, in order."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
