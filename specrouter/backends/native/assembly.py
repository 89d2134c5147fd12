"""Builds the native model that an architecture describes."""

import numpy as np

from specrouter.backends.coverage import ACTIVATIONS
from specrouter.backends.native import _core
from specrouter.backends.native.weights import Weights
from specrouter.models.architecture import (
    Architecture,
    Attention,
    Branch,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerInput,
)
from specrouter.models.executor import PAGE_SIZE, Capacity

# The names of a gated MLP's matrices, where it has one for both the gate and what is gated.
_JOINED = {"gate_up_proj": "down_proj", "input_linear": "output_linear"}


def make_stores(architecture: Architecture, capacity: Capacity) -> _core.Stores:
    """Each has a place for every layer, in 16-bit units."""
    mixers = [layer.mixer for layer in architecture.layers]
    # One head of padding keeps the same head of successive pages out of the same cache sets.
    padding = [2 * PAGE_SIZE * mixers[-1].value_dim]
    far, near = ([PAGE_SIZE * m.kept * (m.is_near == kind) for m in mixers] for kind in (0, 1))
    states = [m.state_bytes // 2 if isinstance(m, DeltaNet) else 0 for m in mixers]
    return _core.Stores(
        _core.KvStore(capacity.pages, far + padding * any(far)),
        _core.KvStore(capacity.near, near + padding * any(near)),
        _core.KvStore(capacity.states, states),
    )


def assemble(weights: Weights, stores: _core.Stores, layers: int | None) -> _core.Model:
    """Of the first layers, or of all. Raises ValueError if the weights do not fit."""
    shape = weights.source.architecture
    assembly, embedding = Assembly(weights), weights.whole("model.embed_tokens")
    model = _core.Weights(
        embedding,
        shape.embedding_scale,
        assembly.layer_inputs(),
        [block for index in range(layers or len(shape.layers)) for block in assembly.layer(index)],
        assembly.gains("model.norm", shape.logit_scale),
        weights.matrix("model.embed_tokens" if shape.tied else "lm_head"),
        shape.logit_cap,
    )
    ropes = [_core.Rope(list(rope.frequencies), rope.amplitude) for rope in assembly.ropes]
    return _core.Model(weights.cpu, stores, model, ropes, shape.norm_epsilon)


class Assembly:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._shape = weights.source.architecture
        self._floats = weights.source.floats
        ropes = (getattr(layer.mixer, "rope", None) for layer in self._shape.layers)
        self.ropes = list(dict.fromkeys(filter(None, ropes)))

    def gains(self, module: str, scale: float = 1.0) -> list[float]:
        return _listed((self._floats(f"{module}.weight") + self._shape.norm_offset) * scale)

    def layer_inputs(self) -> _core.LayerInputs | None:
        """The mean, times √2, of a token's own embedding and a projection of its common one."""
        own = [part for part in self._shape.layers[0].parts if isinstance(part, LayerInput)]
        if not own:
            return None
        return _core.LayerInputs(
            self._weights.whole("model.embed_tokens_per_layer"),
            self._weights.matrix("model.per_layer_model_projection"),
            self.gains("model.per_layer_projection_norm", 0.5**0.5),
            (own[0].width / 2) ** 0.5,
            self._shape.width**-0.5,
        )

    def layer(self, index: int) -> list[_core.Block]:
        layer, prefix = self._shape.layers[index], f"model.layers.{index}."

        def norm(name: str) -> list[float]:
            return self.gains(prefix + name) if name else []

        def branch(own: Branch) -> _core.Branch:
            return _core.Branch(norm(own.before), self.part(own, index), norm(own.after))

        carry = self._floats(prefix + layer.carry).item() if layer.carry else 1.0
        return [
            _core.Block(
                list(map(branch, block.branches)),
                norm(block.after),
                self._shape.block_scale,
                carry if block is layer.blocks[-1] else 1.0,
            )
            for block in layer.blocks
        ]

    def part(self, branch: Branch, index: int) -> object:
        prefix = f"model.layers.{index}."
        match part := branch.part:
            case Attention():
                return self._attention(part, index, f"{prefix}self_attn.")
            case DeltaNet():
                return self._delta_net(part, index, f"{prefix}linear_attn.")
            case GatedMlp():
                return self._mlp(part, prefix + part.module, prefix)
            case Experts():
                return self._experts(part, prefix, branch.before)
            case LayerInput():
                gate = self._weights.matrix(f"{prefix}per_layer_input_gate")
                output = self._weights.matrix(f"{prefix}per_layer_projection")
                return _core.LayerInput(gate, output, _activation(part.activation), index)

    def _attention(self, part: Attention, index: int, prefix: str) -> _core.SelfAttention:
        def norm(name: str) -> list[float]:
            return self.gains(prefix + name) if self._weights.has(prefix + name) else []

        made = 0 if part.reads is not None else 1 if part.keys_are_values else 2
        inputs = ["qkv"] if self._weights.has(f"{prefix}qkv_proj") else "qkv"[: 1 + made]
        return _core.SelfAttention(
            inputs=self._weights.stack(*(f"{prefix}{name}_proj" for name in inputs)),
            output=self._weights.matrix(f"{prefix}o_proj"),
            heads=part.heads,
            kv_heads=part.kv_heads,
            dim=part.head_dim,
            made=made,
            layer=index if part.reads is None else part.reads,
            window=part.window,
            rope=self.ropes.index(part.rope) if part.rope else -1,
            scale=part.scale,
            gated=part.gated,
            query_norm=norm("q_norm"),
            key_norm=norm("k_norm"),
            value_norm=[1.0] * part.value_dim * part.normalised_values,
            growth=part.growth,
            period=part.period,
        )

    def _delta_net(self, part: DeltaNet, index: int, prefix: str) -> _core.DeltaNet:
        inputs = (f"{prefix}in_proj_{name}" for name in ("z", "qkv", "b", "a"))
        return _core.DeltaNet(
            inputs=self._weights.stack(*inputs),
            output=self._weights.matrix(f"{prefix}out_proj"),
            key_heads=part.key_heads,
            heads=part.heads,
            key_dim=part.key_dim,
            dim=part.value_dim,
            layer=index,
            convolution=_listed(self._floats(f"{prefix}conv1d.weight").T),
            decays=_listed(np.exp(self._floats(f"{prefix}A_log"))),
            decay_biases=_listed(self._floats(f"{prefix}dt_bias")),
            norm=_listed(self._floats(f"{prefix}norm.weight")),
            tiled=part.tiled,
        )

    def _mlp(self, part: GatedMlp, module: str, prefix: str) -> _core.Mlp:
        joined = [name for name in _JOINED if self._weights.has(f"{module}.{name}")]
        inputs = [f"{module}.{name}" for name in joined or ("gate_proj", "up_proj")]
        return _core.Mlp(
            self._weights.stack(*inputs, *[prefix + part.gate] * bool(part.gate)),
            self._weights.matrix(f"{module}.{_JOINED[joined[0]] if joined else 'down_proj'}"),
            _activation(part.activation),
            bool(part.gate),
        )

    def _experts(self, part: Experts, prefix: str, before: str) -> _core.Experts:
        if part.router_norm:
            norm = _listed(self._floats(prefix + part.router_norm) * self._shape.width**-0.5)
        else:
            norm = self.gains(prefix + before) if before else []
        modules = (f"{prefix}{part.each.module}.{expert}" for expert in range(part.count))
        return _core.Experts(
            self._weights.whole(prefix + part.router),
            norm,
            [self._mlp(part.each, module, prefix) for module in modules],
            _listed(self._floats(prefix + part.scales)) if part.scales else [1.0] * part.count,
            part.chosen,
            part.normalised,
        )


def _activation(name: str) -> _core.Activation:
    return _core.Activation[ACTIVATIONS[name]]


def _listed(values: np.ndarray) -> list[float]:
    return list(values.ravel().tolist())
