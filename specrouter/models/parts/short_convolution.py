"""A convolution over the last few positions, between two gates."""

from dataclasses import dataclass

from specrouter.models.parts.part import Mixer, Needs, RecurrentState
from specrouter.models.parts.tensors import Reader, Tensors


@dataclass(frozen=True)
class ShortConvolution(Mixer):
    width: int
    taps: int

    module = "conv"

    @property
    def kept(self) -> int:
        return self.width

    @property
    def state(self) -> RecurrentState:
        return RecurrentState(matrices=(0,), tail=(self.taps - 1, self.width))

    def needs(self) -> Needs:
        return Needs(self.width)

    def tensors(self, layer: Reader) -> Tensors:
        stored = layer.within(self.module)
        return Tensors(
            stored.matrices(["in_proj"], 3 * self.width, self.width),
            stored.matrix("out_proj", self.width, self.width),
            vectors={
                "convolution": stored.convolution("conv", self.width, self.taps),
                "biases": stored.any_vector("conv.bias", self.width),
            },
        )
