"""The example's model again, in one float64 process: a document at a time, with no collective."""

import torch
from torch.nn import functional


def reference(config, weights, documents, coefficient, max_norm):
    """Returns the loss, the norm and the clipped gradients, which are None where unused."""
    w = {name: value.double().requires_grad_() for name, value in weights.items()}
    routings = [[] for _ in range(config.layers)]
    losses = [_document(config, w, each, routings) for each in documents if len(each) > 1]
    balances = [_balance(config, torch.cat(each)) for each in routings]
    loss = torch.cat(losses).mean() + coefficient * torch.stack(balances).mean()
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in w.values() if each.grad is not None]).norm()
    factor = min(1, max_norm / (norm.item() + 1e-6))
    gradients = {name: None if v.grad is None else v.grad * factor for name, v in w.items()}
    return loss.item(), norm.item(), gradients


def _document(config, w, document, routings):
    tokens, targets = torch.tensor(document[:-1]), torch.tensor(document[1:])
    x = w["embedding"][tokens] + w["positions"][: len(tokens)]
    streams = torch.einsum("nd,td->tnd", w["spread"], x)
    for layer, routing in enumerate(routings):
        at = f"blocks.{layer}."
        x, update = _connect(config, w, at + "around_attention.", streams)
        streams = update(_attention(config, w, at + "attention.", x))
        x, update = _connect(config, w, at + "around_mixture.", streams)
        streams = update(_mixture(config, w, at + "mixture.", x, routing))
    hidden = _normalized(torch.einsum("nd,tnd->td", w["collect"], streams)) * w["norm.weight"]
    return functional.cross_entropy(hidden @ w["embedding"].T, targets, reduction="none")


def _normalized(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def _connect(config, w, at, streams):
    n, gates = config.streams, w[at + "gates"]
    maps = _normalized(streams.flatten(1)) @ w[at + "maps.weight"].T
    read = (w[at + "read"] + gates[0] * maps[:, :n]).sigmoid()
    write = 2 * (w[at + "write"] + gates[1] * maps[:, n : 2 * n]).sigmoid()
    mix = (w[at + "mix"] + gates[2] * maps[:, 2 * n :].view(-1, n, n)).exp()
    for _ in range(config.sinkhorn_iterations):
        mix = mix / mix.sum(1, keepdim=True)
        mix = mix / mix.sum(2, keepdim=True)
    x = _normalized(torch.einsum("tn,tnd->td", read, streams)) * w[at + "norm.weight"]
    return x, lambda y: mix @ streams + torch.einsum("tn,td->tnd", write, y)


def _attention(config, w, at, x):
    q, k, v = (
        each.view(len(x), config.heads, -1).transpose(0, 1)
        for each in (x @ w[at + "qkv.weight"].T).chunk(3, -1)
    )
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return heads.transpose(0, 1).flatten(1) @ w[at + "out.weight"].T


def _mixture(config, w, at, x, routing):
    def linear(name, x):
        return x @ w[f"{at}{name}.weight"].T + w[f"{at}{name}.bias"]

    def expert(number, x):
        return linear(f"experts.{number}.2", functional.gelu(linear(f"experts.{number}.0", x)))

    probabilities = linear("router", x).softmax(-1)
    routing.append(probabilities)
    return torch.stack(
        [
            sum(p[e] * expert(e, token) for e in p.topk(config.top_k).indices.tolist())
            for token, p in zip(x, probabilities, strict=True)
        ]
    )


def _balance(config, probabilities):
    experts = probabilities.shape[1]
    chosen = functional.one_hot(probabilities.topk(config.top_k).indices, experts)
    return experts * (chosen.double().mean((0, 1)) * probabilities.mean(0)).sum()
