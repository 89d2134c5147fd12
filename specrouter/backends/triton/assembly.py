"""Builds the Triton model that an architecture describes."""

from collections.abc import Sequence

import numpy as np
import torch

from specrouter.backends.coverage import ACTIVATIONS
from specrouter.backends.kv_store import KvMemory
from specrouter.backends.triton import model
from specrouter.backends.triton.kernels.delta_net import Net
from specrouter.backends.triton.kernels.heads import Heads, made_by
from specrouter.backends.triton.kernels.stream import Joint
from specrouter.backends.triton.weights import Weights
from specrouter.models.architecture import (
    Attention,
    Block,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerInput,
)

# An MLP's first matrices and its last, as each kind of checkpoint names them.
_MLPS = (
    (["gate_up_proj"], "down_proj"),
    (["input_linear"], "output_linear"),
    (["gate_proj", "up_proj"], "down_proj"),
)


def assemble(weights: Weights, memory: KvMemory, layers: int) -> model.Model:
    """Of the first layers. Raises ValueError if the weights do not fit their description."""
    shape, assembly = weights.source.architecture, _Assembly(weights, memory)
    head = "model.embed_tokens" if shape.tied else "lm_head"
    return model.Model(
        weights.dtype,
        shape.norm_epsilon,
        weights.whole("model.embed_tokens", shape.vocabulary, shape.width),
        shape.embedding_scale,
        assembly.layer_inputs(),
        [assembly.layer(index) for index in range(layers)],
        weights.place([assembly.gains("model.norm", shape.width) * shape.logit_scale]),
        weights.stack([head], shape.vocabulary, shape.width),
        float(shape.logit_cap),
    )


class _Assembly:
    def __init__(self, weights: Weights, memory: KvMemory) -> None:
        self._weights = weights
        self._memory = memory
        self._shape = weights.source.architecture
        self._width = self._shape.width
        self._like = torch.empty(0, dtype=weights.dtype, device=weights.device)

    def gains(self, module: str, size: int) -> np.ndarray:
        return np.asarray(self._weights.floats(f"{module}.weight", size) + self._shape.norm_offset)

    def layer_inputs(self) -> model.LayerInputs | None:
        """The mean, times √2, of a token's own embedding and a projection of its common one."""
        shape, weights = self._shape, self._weights
        width = next((p.width for p in shape.layers[0].parts if isinstance(p, LayerInput)), 0)
        if not width:
            return None
        gains = weights.place(self.gains("model.per_layer_projection_norm", width))
        # The projection is divided by √width before its norm, where only the epsilon feels it.
        joint = Joint(shape.norm_epsilon * shape.width, (), gains, width**-0.5, (width / 2) ** 0.5)
        size = width * len(shape.layers)
        table = weights.whole("model.embed_tokens_per_layer", shape.vocabulary, size)
        projection = weights.stack(["model.per_layer_model_projection"], size, shape.width)
        return model.LayerInputs(table, projection, joint, width)

    def layer(self, index: int) -> list[model.Block]:
        layer, prefix = self._shape.layers[index], f"model.layers.{index}."
        carry = self._weights.floats(prefix + layer.carry, 1).item() if layer.carry else 1.0
        return [
            self._block(block, index, prefix, carry if block is layer.blocks[-1] else 1.0)
            for block in layer.blocks
        ]

    def _block(self, block: Block, index: int, prefix: str, carry: float) -> model.Block:
        def after(name: str) -> torch.Tensor | None:
            return self._weights.place(self.gains(prefix + name, self._width)) if name else None

        names = list(dict.fromkeys(branch.before for branch in block.branches))
        if len(block.branches) > 2 or (names[1:] and "" in names):
            raise ValueError("one of its blocks has a form that the kernels lack")
        norms = [self.gains(prefix + name, self._width) for name in names if name]
        branches: list[tuple[int, model.Part]] = []
        for branch in block.branches:
            norm = router = names.index(branch.before)
            if isinstance(branch.part, Experts) and branch.part.router_norm:
                own = self._weights.floats(prefix + branch.part.router_norm, self._width)
                router, norms = len(norms), [*norms, own * self._width**-0.5]
            branches.append((norm, self._part(branch.part, index, prefix, router)))
        afters = [after(branch.after) for branch in block.branches]
        shape = self._shape
        joint = Joint(
            shape.norm_epsilon, afters, after(block.after), float(shape.block_scale), carry
        )
        return model.Block(self._weights.place(norms) if norms else None, branches, joint)

    def _part(
        self,
        part: Attention | DeltaNet | GatedMlp | Experts | LayerInput,
        index: int,
        prefix: str,
        router: int,
    ) -> model.Part:
        weights = self._weights
        match part:
            case Attention():
                return self._attention(part, index, f"{prefix}self_attn.")
            case DeltaNet():
                return self._delta_net(part, index, f"{prefix}linear_attn.")
            case GatedMlp():
                return self._mlp(part, [prefix], f"{part.module}.")
            case Experts():
                starts = [f"{prefix}{part.each.module}.{expert}." for expert in range(part.count)]
                scales = weights.floats(prefix + part.scales, part.count) if part.scales else 1
                return model.ExpertsPart(
                    part,
                    weights.whole(prefix + part.router, part.count, self._width),
                    router,
                    weights.place(scales * np.ones(part.count)),
                    self._mlp(part.each, starts, ""),
                )
            case LayerInput():
                return model.MlpPart(
                    weights.stack([f"{prefix}per_layer_input_gate"], part.width, self._width),
                    weights.stack([f"{prefix}per_layer_projection"], self._width, part.width),
                    ACTIVATIONS[part.activation],
                    column=index * part.width,
                )

    def _attention(self, part: Attention, index: int, prefix: str) -> model.AttentionPart:
        weights, dim, made = self._weights, part.head_dim, made_by(part)
        norms = [f"{prefix}q_norm", f"{prefix}k_norm"]
        gains = [self.gains(name, dim) if weights.has(name) else np.ones(dim) for name in norms]
        heads = Heads(
            part,
            weights.place([*gains, np.ones(dim)]),
            (weights.has(norms[0]), weights.has(norms[1]), part.normalised_values),
            weights.place(part.rope.frequencies) if part.rope else None,
            self._shape.norm_epsilon,
        )
        names = ["qkv"] if weights.has(f"{prefix}qkv_proj") else "qkv"[: 1 + made]
        outputs = ((1 + part.gated) * part.heads + made * part.kv_heads) * dim
        store = self._memory.near if part.is_near else self._memory.far
        return model.AttentionPart(
            weights.stack([f"{prefix}{name}_proj" for name in names], outputs, self._width),
            weights.stack([f"{prefix}o_proj"], self._width, part.heads * dim),
            heads,
            store.layer(index if made else part.reads or 0, part.kv_heads, 2 * dim, self._like),
        )

    def _delta_net(self, part: DeltaNet, index: int, prefix: str) -> model.DeltaNetPart:
        weights, values = self._weights, part.heads * part.value_dim
        matrices, tails = self._memory.states(
            index,
            self._like.new_empty((part.heads, part.key_dim, part.value_dim), dtype=torch.float32),
            self._like.new_empty((part.taps - 1, part.kept)),
        )
        taps = weights.floats(f"{prefix}conv1d.weight", part.channels * part.taps)
        net = Net(
            part,
            self._memory.near.layer(index, 1, part.kept, self._like),
            matrices,
            tails,
            weights.place(taps.reshape(-1, part.taps).T),
            weights.place(np.exp(weights.floats(f"{prefix}A_log", part.heads))),
            weights.place(weights.floats(f"{prefix}dt_bias", part.heads)),
            weights.place(weights.floats(f"{prefix}norm.weight", part.value_dim)),
            self._shape.norm_epsilon,
        )
        names = [f"{prefix}in_proj_{name}" for name in ("z", "qkv", "b", "a")]
        return model.DeltaNetPart(
            weights.stack(names, values + part.channels + 2 * part.heads, self._width),
            weights.stack([f"{prefix}out_proj"], self._width, values),
            net,
        )

    def _mlp(self, part: GatedMlp, starts: Sequence[str], module: str) -> model.MlpPart:
        weights = self._weights
        found = (names for names in _MLPS if weights.has(starts[0] + module + names[0][0]))
        first, last = next(found, _MLPS[-1])
        inputs = [module + name for name in first]
        return model.MlpPart(
            weights.stack(inputs, 2 * part.inner, self._width, starts),
            weights.stack([module + last], self._width, part.inner, starts),
            ACTIVATIONS[part.activation],
            weights.whole(starts[0] + part.gate, 1, self._width) if part.gate else None,
        )
