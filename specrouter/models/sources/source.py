"""What any format gives: an architecture, tensors and a tokenizer."""

import copy
import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError
from specrouter.models.architecture import Architecture
from specrouter.models.sources.joined import pieces_of

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# Methods whose weights transformers either widens, or runs with kernels that it downloads.
WIDENABLE = ("fp8", "mxfp8", "mxfp4")
# This family's stacks of experts are [expert][input][output], with gates and others by turns.
INTERLEAVING = "gpt_oss"
# What some families call the modules outside the layers.
_USUAL_NAMES = {"embeddings": "embed_tokens", "norm_f": "norm", "embedding_norm": "norm"}
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # Training changes every tensor, so any sample shows it.


# Given a module's name and some rows of its matrix: those rows as a back end holds them.
Rounding = Callable[[str, NDArray[np.float32]], NDArray[np.float32]]


def unrounded(_: str, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return rows


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str  # As its file spells it: BF16, F32, Q4_K, ...
    shape: list[int]
    bits: float = 0  # For each weight, if the file is a GGUF.
    scale: float = 1.0  # Multiplies all of its stored values.


class IsHead(SetupError):
    """What was opened as a model is a draft head."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} is a head; give it as --draft, with the model that it was made for"
        )


class Download(NamedTuple):
    """What is known of a model whose weights are still to be fetched."""

    bytes: int = 0
    parameters: float = 0  # At least. With 0, the weights cannot be made smaller.


class Source(ABC):
    name: str  # As the user gave it.
    architecture: Architecture
    # The text model's, by transformers' names. In a family described in full, each expert is apart.
    tensors: dict[str, Tensor]
    quantised: str = ""  # The method, if it is one that only transformers runs.
    in_blocks: bool = False  # Whether it has any of GGUF's quantised types.
    hub_kernels: bool = False  # Whether transformers may fetch kernels for it, and run them.

    @property
    @abstractmethod
    def config(self) -> Any:
        """transformers' own."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """transformers' own."""

    @property
    @abstractmethod
    def end_tokens(self) -> frozenset[int]: ...

    @cached_property
    def suppressed_tokens(self) -> frozenset[int]:
        """Those that its makers say it must never write, such as the end of an image."""
        return self._token_ids(self.sampling.get("suppress_tokens"))

    def _token_ids(self, listed: object) -> frozenset[int]:
        """Those of a file's list, or its single value, that the model has."""
        ids, size = listed if isinstance(listed, list) else [listed], self.architecture.vocabulary
        return frozenset(token for token in ids if type(token) is int and 0 <= token < size)

    @property
    @abstractmethod
    def sampling(self) -> dict[str, Any]:
        """The settings that its makers recommend, by transformers' names, unchecked."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the weights, without reading them all."""

    @abstractmethod
    def rows(self, name: str, types: Container[str]) -> NDArray[np.uint8]:
        """A matrix as [output][byte], without its scale. A GGUF type that is not among `types`
        becomes float32."""

    @abstractmethod
    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]: ...

    @abstractmethod
    def prediction_layer(self) -> "Source | None":
        """Any layer that predicts a further token, as a model that has only that one."""

    def with_one_layer(self) -> Self:
        """A copy that is yet to be given the layer's tensors."""
        part, shape = copy.copy(self), self.architecture
        layer = next(each for each in shape.layers if each.mixer and not each.mixer.is_local)
        part.architecture = replace(shape, layers=(layer,))
        return part

    def expert(self, name: str, index: int, rounding: Rounding = unrounded) -> NDArray[np.float32]:
        """One expert's part of a parameter in which transformers stacks them all."""
        module, _, stack = name.rpartition(".")
        parts = [f"{module}.{index}.{kind}_proj" for kind in stacked_kinds(stack)]
        if stack.endswith("_bias"):
            found = [self.floats(f"{part}.bias") for part in parts]
        else:
            found = [rounding(part, self.floats(f"{part}.weight")) for part in parts]
        if self.architecture.family != INTERLEAVING:
            return np.concatenate(found)
        return np.stack(found, axis=1).reshape(-1, *found[0].shape[1:]).T

    def pretrained(self, **options: Any) -> Any:
        """What transformers' `from_pretrained` returns for it."""
        import torch
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        options.setdefault("config", self.config)
        dtype = getattr(torch, str(options["dtype"]).removeprefix("torch."))
        places = options["device_map"] if isinstance(options.get("device_map"), dict) else {}
        weights = {}
        for name, shape in shapes_of(self.config).items():
            if ".experts." in name:
                value = np.stack([self.expert(name, index) for index in range(shape[0])])
            elif name in self.tensors:
                value = self.floats(name)
            elif pieces := pieces_of(self.config, name, shape[0]):
                value = np.concatenate([*map(self.floats, pieces)])
                value = value[np.concatenate([*pieces.values()]).argsort()]
            else:
                continue
            # Each goes to its device at once: the host may not hold them all.
            device = (at for start, at in places.items() if f"{name}.".startswith(f"{start}."))
            weights[name] = torch.from_numpy(value).to(next(device, places.get("", "cpu")), dtype)
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        options["use_kernels"] = self.hub_kernels
        return kind.from_pretrained(None, state_dict=weights, **options)

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise SetupError(f"{self.name} lacks the tensor {name}; download it again")
        return self.tensors[name]

    @cached_property
    def parameters(self) -> int:
        return self._count("")

    @cached_property
    def expert_parameters(self) -> int:
        return self._count(".experts.")

    @cached_property
    def table_parameters(self) -> int:
        """Of the layers' own embeddings, of which a pass reads only its tokens' rows."""
        return self._count(".embed_tokens_per_layer.")

    def _count(self, part: str) -> int:
        """MXFP4 keeps two weights in each byte of its blocks."""
        named = ((name, t) for name, t in self.tensors.items() if part in name)
        return sum(math.prod(t.shape) * (1 + name.endswith("_blocks")) for name, t in named)

    @property
    def files(self) -> set[Path]:
        return {tensor.file for tensor in self.tensors.values()}

    @property
    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def types(self) -> list[str]:
        """Of its matrices, the commonest first."""
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.dtype] += math.prod(tensor.shape) * (len(tensor.shape) > 1)
        return [dtype for dtype, count in counts.most_common() if count]

    @property
    def dtype(self) -> str:
        """That of its floating-point weights, or what quantised ones are widened to on torch."""
        floats = [tensor for tensor in self.tensors.values() if tensor.dtype in FLOATS]
        largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
        return FLOATS[largest.dtype if largest and not self.in_blocks else "BF16"]


def usual_name(name: str) -> str:
    """For a module or a tensor of transformers, the name that a source knows it by."""
    steps = name.split(".")
    return ".".join([steps[0], *(_USUAL_NAMES.get(step, step) for step in steps[1:2]), *steps[2:]])


def stacked_kinds(stack: str) -> list[str]:
    """The matrices in one of transformers' stacks of experts: gate_up_proj has gate and up."""
    return stack.partition("_proj")[0].split("_")


def shapes_of(config: Any) -> dict[str, list[int]]:
    """Of all that transformers' model would load."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    return {name: list(value.shape) for name, value in model.state_dict().items()}


def sampled_digest(start: bytes, files: Iterable[Path]) -> str:
    digest = hashlib.sha256(start)
    for path in sorted(files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(_SAMPLES):
                file.seek(size * part // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
