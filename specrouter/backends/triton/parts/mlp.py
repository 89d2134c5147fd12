"""Gated MLPs, which are two products and need no kernel of their own."""

from typing import NamedTuple

import torch

from specrouter.backends.coverage import ACTIVATIONS
from specrouter.backends.triton.kernels import product
from specrouter.backends.triton.kernels.product import Ending, Routing
from specrouter.backends.triton.matrix import Matrix, Stack
from specrouter.backends.triton.model import Pass, Site
from specrouter.models.parts.feed_forward import GatedMlp, LayerInput
from specrouter.models.parts.tensors import Tensors


class MlpPart(NamedTuple):
    inputs: Stack  # The gates' and the ups', as one matrix unless their types differ.
    output: Stack
    activation: str
    shared: Matrix | None = None  # Its one output scales the result, through a sigmoid.
    column: int | None = None  # Where the layers' own inputs hold the ups, if they do.

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        odds = None
        if self.shared:
            odds = current.scratch("odds", len(inputs), 1)
            product.multiply(odds, [self.shared], inputs, current.tile)
        return current.multiply(role, self.output, self.inner(current, inputs), Ending(odds=odds))

    def inner(
        self, current: Pass, inputs: torch.Tensor, routing: Routing | None = None
    ) -> torch.Tensor:
        shape = len(routing.experts if routing else inputs), self.output[0].width
        ups = None if self.column is None else current.layer_inputs
        if apart := self.inputs[1:]:
            ups = current.scratch("ups", *shape)
            product.multiply(ups, apart, inputs, current.tile, routing)
        out = current.rounded("inner", *shape)
        ending = Ending(self.activation, ups, self.column or 0)
        product.multiply(out, self.inputs[:1], inputs, current.tile, routing, ending)
        return out


def gated_mlp(part: GatedMlp | LayerInput, tensors: Tensors, site: Site) -> MlpPart:
    """With experts, it holds all of their matrices."""
    mlps, weights = tensors.experts or [tensors], site.weights
    return MlpPart(
        weights.stack(*(mlp.inputs for mlp in mlps)),
        weights.stack(*([mlp.output] for mlp in mlps)),
        ACTIVATIONS[part.activation],
        weights.whole(tensors.gate) if tensors.gate else None,
    )


def layer_input(part: LayerInput, tensors: Tensors, site: Site) -> MlpPart:
    return gated_mlp(part, tensors, site)._replace(column=site.layer * part.width)
