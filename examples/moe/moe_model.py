"""A small mixture-of-experts language model with hyper-connected residual streams.

Each rank holds some of the experts and some rows of the embedding, and a copy of everything else.
"""

import dataclasses

import torch
import torch.distributed as dist
from moe_data import Batch
from torch import Tensor, nn
from torch.nn import functional

from gradcoord.torch import Scope
from gradcoord.torch.losses import Terms, causal_cross_entropy

# The parameters that differ from rank to rank.
DISTINCT = ["embedding", "*.experts.*"]


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    context: int = 64
    width: int = 48
    heads: int = 4
    layers: int = 2
    streams: int = 4
    experts_per_rank: int = 2
    top_k: int = 2
    sinkhorn_iterations: int = 20


def sinkhorn(logits: Tensor, iterations: int) -> Tensor:
    """Scales exp(logits) until its rows and columns sum to 1. In logarithms nothing overflows."""
    for _ in range(iterations):
        logits = logits.log_softmax(-2).log_softmax(-1)
    return logits.exp()


class HyperConnection(nn.Module):
    """Stands in for `x + layer(x)` on several streams: `mix @ streams + write * layer(read)`.

    All three maps depend on the token. `mix` is doubly stochastic, and so is a product of such
    matrices, so at any depth the streams keep their mean and cannot blow up.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        n = config.streams
        self.iterations = config.sinkhorn_iterations
        self.maps = nn.Linear(n * config.width, 2 * n + n * n, bias=False)
        self.gates = nn.Parameter(torch.full((3,), 0.1))
        self.read = nn.Parameter(torch.zeros(n))
        self.write = nn.Parameter(torch.zeros(n))
        self.mix = nn.Parameter(3 * torch.eye(n))  # Near the identity, so streams stay apart.
        self.norm = nn.RMSNorm(config.width, eps=1e-6)

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the layer's input, the mixed streams, and each stream's share of its output."""
        n = streams.shape[-2]
        flat = streams.flatten(-2)
        maps = self.maps(functional.rms_norm(flat, flat.shape[-1:], eps=1e-6))
        read, write, mix = maps.split([n, n, n * n], -1)
        read = torch.sigmoid(self.read + self.gates[0] * read)
        write = 2 * torch.sigmoid(self.write + self.gates[1] * write)
        mix = sinkhorn(self.mix + self.gates[2] * mix.unflatten(-1, (n, n)), self.iterations)
        layer_input = self.norm((read.unsqueeze(-1) * streams).sum(-2))
        return layer_input, mix @ streams, write.unsqueeze(-1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, mask)
        output: Tensor = self.out(heads.transpose(1, 2).flatten(2))
        return output


class Mixture(nn.Module):
    """Sends each token to its `top_k` experts, wherever they are, and mixes their answers."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.router = nn.Linear(config.width, config.experts_per_rank * dist.get_world_size())
        # Every rank makes all of them and keeps its own, so that one seed serves all ranks.
        experts = [_expert(config.width) for _ in range(self.router.out_features)]
        first = config.experts_per_rank * dist.get_rank()
        own = range(first, first + config.experts_per_rank)
        self.experts = nn.ModuleDict({str(number): experts[number] for number in own})

    def forward(self, x: Tensor, scope: Scope) -> tuple[Tensor, Tensor]:
        """Takes a row for each token. Returns their outputs and their load-balancing terms."""
        probabilities = self.router(x).softmax(-1)
        gates, choices = probabilities.topk(self.top_k)
        counts = choices.flatten().bincount(minlength=self.router.out_features)
        order = choices.flatten().argsort(stable=True)

        by_rank = counts.view(-1, len(self.experts))
        arrived, route = scope.all_to_all(x[order // self.top_k], by_rank, "experts")
        answers = scope.send_back(self._run_experts(arrived, route.counts), route)

        answers = torch.unflatten(answers[order.argsort()], 0, (len(x), self.top_k))
        output = (gates.unsqueeze(-1) * answers).sum(1)
        return output, self._balance(probabilities, counts, scope)

    def _run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`counts[s, e]` rows came from rank `s` for this rank's expert `e`, in that order."""
        owners = torch.arange(len(self.experts)).repeat(len(counts))
        owners = owners.repeat_interleave(counts.flatten())
        results = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts.values()):
            mine = (owners == index).nonzero().flatten().to(rows.device)
            if len(mine):  # An idle expert stays out of the graph, and so gets no gradient.
                results = results.index_copy(0, mine, expert(rows[mine]))
        return results

    def _balance(self, probabilities: Tensor, counts: Tensor, scope: Scope) -> Tensor:
        # The loss is experts * sum over e of (e's share of the choices) * (e's mean probability).
        # With the shares of the whole batch it is a mean of one term a token, as cross-entropy is,
        # and does not depend on how the batch is split. With a rank's own shares it would.
        loads = probabilities.new_tensor(scope.group.all_reduce(counts.tolist(), tag="loads"))
        return len(loads) * probabilities @ (loads / loads.sum().clamp(min=1))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.around_attention = HyperConnection(config)
        self.attention = Attention(config)
        self.around_mixture = HyperConnection(config)
        self.mixture = Mixture(config)

    def forward(self, streams: Tensor, batch: Batch, scope: Scope) -> tuple[Tensor, Tensor]:
        x, mixed, write = self.around_attention(streams)
        streams = mixed + write * self.attention(x, batch.mask).unsqueeze(-2)

        x, mixed, write = self.around_mixture(streams)
        # Only tokens that predict something are routed, so padding loads no expert.
        output, balance = self.mixture(x[batch.predicts], scope)
        output = torch.zeros_like(x).index_put((batch.predicts,), output)
        return mixed + write * output.unsqueeze(-2), balance


class LanguageModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        table = 0.1 * torch.randn(config.vocabulary, config.width)
        shard = table.tensor_split(dist.get_world_size())[dist.get_rank()]
        self.embedding = nn.Parameter(shard.clone())
        self.positions = nn.Parameter(0.1 * torch.randn(config.context, config.width))
        # Streams that began as equals would have nothing to mix.
        self.spread = nn.Parameter(torch.randn(config.streams, config.width))
        self.collect = nn.Parameter(torch.randn(config.streams, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-6)

    def forward(self, batch: Batch, scope: Scope, balance_coefficient: float) -> Terms:
        """Each token's cross-entropy, plus the coefficient times its load-balancing term."""
        table = scope.gather(self.embedding, "embedding")
        x = table[batch.tokens] + self.positions[batch.positions]
        streams = self.spread * x.unsqueeze(-2)
        balances = []
        for block in self.blocks:
            streams, balance = block(streams, batch, scope)
            balances.append(balance)
        hidden = self.norm((self.collect * streams).sum(-2))

        with scope.objective():
            terms = causal_cross_entropy(hidden, table, batch.labels, packing=batch.packing)
            auxiliary = balance_coefficient * torch.stack(balances).mean(0)
            values = terms.values.index_put((batch.predicts,), auxiliary, accumulate=True)
            return Terms(values, terms.normalizers, terms.valid)


def _expert(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
