"""The parts that many decoders have, under the names that Llama gives them."""

from typing import NamedTuple

from inferry.engine.config import Config
from inferry.engine.expert_tensors import MAX_EXPERTS
from inferry.engine.graph import Graph
from inferry.engine.operations import Activation, FeedForward, Value
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine, Weights

_MOST_CHOSEN = 64


class Heads(NamedTuple):
    """The sizes of a layer of attention."""

    hidden: int
    width: int
    queries: int  # how many heads
    keys: int
    has_bias: bool

    @classmethod
    def of(cls, config: Config, *, has_bias: bool = False) -> "Heads":
        hidden, count = config.size("hidden_size"), config.size("num_attention_heads")
        width = config.size("head_dim", hidden // count)
        if width % 2:
            config.refuse("head_dim" if "head_dim" in config.fields else "num_attention_heads")
        return cls(hidden, width, count, config.size("num_key_value_heads", count), has_bias)

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values."""
        return self.queries * self.width, self.keys * self.width, self.keys * self.width

    def projections(self, layer: Weights, which: str = "qkv") -> list[Affine]:
        widths = dict(zip("qkv", self.widths, strict=True))
        own = layer.under("self_attn")
        return [own.affine(f"{x}_proj", widths[x], self.hidden, bias=self.has_bias) for x in which]

    def output(self, layer: Weights, name: str = "o_proj") -> Affine:
        return layer.affine(f"self_attn.{name}", self.hidden, self.widths[0], bias=self.has_bias)


def read_feed_forward(module: Weights, hidden: int, inner: int, bias: bool = False) -> FeedForward:
    return FeedForward(
        module.affine("gate_proj", inner, hidden, bias=bias),
        module.affine("up_proj", inner, hidden, bias=bias),
        module.affine("down_proj", hidden, inner, bias=bias),
    )


class Mixture(NamedTuple):
    """The sizes of a layer of experts."""

    experts: int
    chosen: int  # by each token
    inner: int
    activation: Activation
    normalized: bool = True
    has_bias: bool = False
    router: str = "gate"

    @classmethod
    def of(cls, config: Config, activation: Activation) -> "Mixture":
        config = config.renamed(
            num_experts="num_local_experts",
            num_experts_per_tok="top_k_experts",
            moe_intermediate_size="intermediate_size",
        )
        count, chosen = config.size("num_experts"), config.size("num_experts_per_tok")
        if count > MAX_EXPERTS:
            config.refuse("num_experts", f"The most is {MAX_EXPERTS}.")
        if chosen > (most := min(count, _MOST_CHOSEN)):
            config.refuse("num_experts_per_tok", f"The most is {most}.")
        return cls(count, chosen, config.size("moe_intermediate_size"), activation)

    def route(self, g: Graph, x: Value, module: Weights) -> Value:
        """The experts' scores."""
        router = module.affine(self.router, self.experts, x.width, bias=self.has_bias)
        return g.linear(x, router, is_sensitive=True)

    def add(
        self,
        g: Graph,
        x: Value,
        module: Weights,
        *,
        scores: Value | None = None,
        residual: Value | None = None,
        scales: Stored | None = None,
    ) -> Value:
        experts = [
            read_feed_forward(module.under(f"experts.{i}"), x.width, self.inner, self.has_bias)
            for i in range(self.experts)
        ]
        return g.experts(
            x,
            scores or self.route(g, x, module),
            experts,
            self.chosen,
            self.activation,
            normalized=self.normalized,
            residual=residual,
            scales=scales,
        )
