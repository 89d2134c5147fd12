"""The torch executor: a transformers model in eager mode, over our KV pages."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from specrouter.errors import SetupError, first_line
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.executor import Array, Span
from specrouter.models.torch import attention

_CHECK_TOKENS = 8


class TorchExecutor:
    backend = "torch"

    def __init__(self, checkpoint: Checkpoint, device: str, pages: int, threads: int) -> None:
        self.device = device
        self._store = attention.KvStore(pages)
        torch.set_num_threads(threads)
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise SetupError(f"cannot use the device {device!r}: {first_line(error)}") from error
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder, dtype="auto", use_safetensors=True, trust_remote_code=False
            )
            self._model = model.to(self._device).eval()
            self._switch_attention(checkpoint.vocabulary)
        except Exception as error:
            cause = first_line(error)
            raise SetupError(f"cannot run {checkpoint.source} on torch: {cause}") from error

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Array:
        batch = attention.Batch(spans, self._store, self._device)
        output = self._model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.wanted,
            use_cache=False,
            paged_batch=batch,
        )
        logits = output.logits[0].float()
        return logits.numpy() if logits.device.type == "cpu" else logits

    @torch.inference_mode()
    def _switch_attention(self, vocabulary: int) -> None:
        """Moves the model to our pages, and checks that they hold all of its state."""
        places = list(range(_CHECK_TOKENS))
        tokens = [vocabulary * (place + 1) // (_CHECK_TOKENS + 1) for place in places]
        stock = self._model(torch.tensor([tokens], device=self._device)).logits[0, -1].float()
        self._model.set_attn_implementation(attention.NAME)
        self.forward([Span(tokens[:-1], places[:-1], places[:-1], [0], 0)])
        ours = self.forward([Span(tokens[-1:], places[-1:], places[-1:], [0], 1)])[0]
        error = (torch.as_tensor(ours) - stock).norm() / stock.norm()
        if not error < (1e-3 if self._model.dtype == torch.float32 else 0.1):
            raise ValueError("it keeps state outside its KV cache, which cannot be rolled back")
