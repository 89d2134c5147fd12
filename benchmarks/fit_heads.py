"""Fits an EAGLE-3 head and Medusa heads to a small model, in a few minutes on a CPU.

Published heads see thousands of times more text. These show that the whole path works.
"""

import json
import random
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import typer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, silu
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from specrouter.backends.heads.states import States
from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.pool import Pool
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.profiling.prompts import Sample, read_prompts

LENGTH = 160  # Of each text, its prompt included.
SHORT = 300  # Characters.
TOKENS = 4096  # The commonest in the texts. A head proposes no others.
DEPTH = 3  # Medusa's heads,
SOFTER = 0.3  # and the scale of their logits: they are far less sure than the target.
POOL = """[target]
name = "target"
model = "{}"

[[drafters]]
model = "eagle3"
quantization = "auto"

[[drafters]]
model = "medusa"
quantization = "auto"

[[drafters]]
name = "int4"
from_target = true
quantization = "int4"
"""


class Corpus(NamedTuple):
    tokens: Tensor  # [text][position]
    states: Tensor  # [text][position][tap][width]. The last tap is the final state.
    answered: Tensor  # [text][position]: whether to learn the token that follows.


def split(prompts: Path) -> tuple[list[Sample], list[Sample]]:
    """The short prompts: those to fit to, and every fifth, which is kept for measuring."""
    short = [each for each in read_prompts(prompts) if len(each.messages[0]["content"]) < SHORT]
    return [each for index, each in enumerate(short) if index % 5], short[::5]


def passages(pool: Pool, prompts: Path) -> list[list[int]]:
    """The long prompts, cut up. Reading is cheaper than answering, and teaches more words."""
    texts = (each.messages[0]["content"] for each in read_prompts(prompts))
    tokens = pool.source.tokenizer.encode("\n\n".join(t for t in texts if len(t) >= SHORT))
    return [tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens), LENGTH)]


def answer(pool: Pool, prompts: list[list[int]], states: States) -> Corpus:
    """All at once, at temperature 0.7. A prompt that leaves no room is only read."""
    executor, width = pool.models[pool.target].executor, pool.source.architecture.width
    cache, rng = KvCache(pool.kv_owners, pool.pages), np.random.default_rng(0)
    texts = [Transcript(cache, prompt) for prompt in prompts]
    answered = torch.zeros(len(texts), LENGTH, dtype=torch.bool)
    for index, text in enumerate(texts):
        answered[index] = len(text.tokens) == LENGTH
        text.resume()
        text.reserve([pool.target], LENGTH)
        if not index:  # The others share its template's opening.
            executor.forward(text.target.spans(len(text.tokens) - 1, 0))
            text.advance(pool.target, len(text.tokens) - 1)
            text.commit()
            text.reserve([pool.target], LENGTH)
    going = dict(enumerate(texts))
    while going:
        logits = executor.forward([t.target.spans(len(t.tokens), 1)[0] for t in going.values()])
        for (index, text), row in zip(list(going.items()), logits, strict=True):
            text.advance(pool.target, len(text.tokens))
            answered[index, len(text.tokens) - 1] = True
            near = (row > row.max() - 6).nonzero()[0]
            token = int(near[(row[near] / 0.7 + rng.gumbel(size=len(near))).argmax()])
            if len(text.tokens) == LENGTH or token in pool.source.end_tokens:
                del going[index]
            else:
                text.extend([token])
    tokens, kept = torch.zeros_like(answered, dtype=torch.long), []
    for index, text in enumerate(texts):
        tokens[index, : len(text.tokens)] = torch.tensor(text.tokens)
        pages = text.target.resumable()[0]
        kept.append(states.read([page * PAGE_SIZE + i for page in pages for i in range(PAGE_SIZE)]))
    return Corpus(tokens, torch.from_numpy(np.stack(kept)).unflatten(2, (-1, width)), answered)


class Eagle3(nn.Module):
    """With the tensors' names of `speculators`."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, layer = config.hidden_size, llama.LlamaDecoderLayer(config, 0)
        self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(width) for _ in range(3))
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.layers, self.norm = nn.ModuleList([layer]), llama.LlamaRMSNorm(width)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        layer.hidden_norm = llama.LlamaRMSNorm(width)
        # A row's own token reaches the stream only by attention, so each starts by seeing itself.
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * width, width, bias=False))
            getattr(layer.self_attn, name).weight.data = torch.eye(width, 2 * width)
        nn.init.orthogonal_(layer.self_attn.o_proj.weight, 0.5)

    def enter(self, states: Tensor) -> Tensor:
        return self.fc(torch.cat([n(states[:, :, i]) for i, n in enumerate(self.fc_norm)], -1))

    def forward(self, embedded: Tensor, stream: Tensor) -> Tensor:
        layer: Any = self.layers[0]
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(stream)], -1)
        angles = self.rotary(both, torch.arange(both.shape[1])[None])
        stream = stream + layer.self_attn(both, angles, None)[0]
        return stream + layer.mlp(layer.post_attention_layernorm(stream))


def fit(module: nn.Module, loss: Callable[[list[int]], Tensor], texts: int, epochs: int) -> None:
    order = [text for _ in range(epochs) for text in random.sample(range(texts), texts)]
    batches = [order[first : first + 2] for first in range(0, len(order), 2)]
    optimiser = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 1e-3, len(batches), pct_start=0.05, cycle_momentum=False
    )
    for step, batch in enumerate(batches):
        (value := loss(batch)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        rates.step()
        if step % 100 == 0:
            print(f"Step {step} of {len(batches)}: loss {value.item():.2f}", flush=True)


def fit_eagle3(
    config: LlamaConfig, corpus: Corpus, table: Tensor, output: Tensor, epochs: int
) -> Eagle3:
    """Its second pass reads the first one's guesses at half the positions."""
    head = Eagle3(config)

    def loss(batch: list[int]) -> Tensor:
        states, asked = corpus.states[batch], corpus.answered[batch, 1:]
        embedded, true = table[corpus.tokens[batch, 1:]], head.enter(states[:, :-1])
        first = head(embedded, true)
        guesses = torch.cat([true[:, :1], first[:, :-1]], 1)
        second = head(embedded, guesses.where(guessed := torch.rand(*asked.shape, 1) < 0.5, true))
        both = torch.cat([first[asked], second[asked & guessed[..., 0]]])
        wanted = (states[:, 1:, -1][asked] @ output.T).softmax(-1)
        wanted = torch.cat([wanted, wanted[guessed[..., 0][asked]]])
        return cross_entropy(head.norm(both) @ output.T, wanted)

    fit(head, loss, len(corpus.tokens), epochs)
    return head


def fit_medusa(corpus: Corpus, output: Tensor) -> nn.ModuleList:
    width = output.shape[1]
    blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(DEPTH))

    def loss(batch: list[int]) -> Tensor:
        final, asked, total = corpus.states[batch, :, -1], corpus.answered[batch], torch.zeros(())
        wanted = (final @ output.T).softmax(-1)
        for ahead, block in enumerate(blocks, 1):
            state = final[:, :-ahead][counted := asked[:, ahead:]]
            logits = SOFTER * (state + silu(block(state))) @ output.T
            total += cross_entropy(logits, wanted[:, ahead:][counted])
        return total / DEPTH

    fit(blocks, loss, len(corpus.tokens), 1)
    return blocks


def write(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def main(
    prompts: Path,
    out: Path,
    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    texts: int = 300,
    epochs: int = 2,
    threads: int | None = None,
) -> None:
    """Writes both heads, and `heads.toml`, a pool of them."""
    random.seed(0)
    torch.manual_seed(0)
    spec = PoolSpec("fit", ModelSpec("target", target, "int8"))  # It answers sooner.
    pool = open_pool(spec, threads=threads)
    shape = pool.source.architecture
    layers = len(shape.layers)
    taps = [2, layers // 2, layers - 1]
    stored = np.zeros((pool.pages * PAGE_SIZE, 4 * shape.width), np.uint16)
    executor: Any = pool.models[pool.target].executor
    executor.leave_states(states := States((*taps, layers), True, stored))
    asked = [build_request(pool, each.messages[:1]).prompt[:LENGTH] for each in split(prompts)[0]]
    read = passages(pool, prompts)[:texts]
    groups = [
        list(islice(cycle(asked), texts)),
        *(read[i : i + 20] for i in range(0, len(read), 20)),
    ]
    parts = [answer(pool, group, states) for group in groups]
    corpus = Corpus(*map(torch.cat, zip(*parts, strict=True)))
    print(f"{corpus.answered.sum()} tokens, {parts[0].answered.sum()} of them answers", flush=True)

    table = torch.from_numpy(pool.source.floats("model.embed_tokens.weight"))
    output = table if shape.tied else torch.from_numpy(pool.source.floats("lm_head.weight"))
    counts = corpus.tokens.flatten().bincount(minlength=shape.vocabulary)
    counts[list(pool.source.end_tokens)] += texts
    tokens = counts.argsort(descending=True, stable=True)[:TOKENS].sort().values
    output = output[tokens]

    heads = shape.width // 64
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=2 * shape.width,
        num_hidden_layers=1,
        num_attention_heads=heads,
        attn_implementation="sdpa",
    )
    eagle = fit_eagle3(config, corpus, table, output, epochs).state_dict()
    settings = {"speculators_model_type": "eagle3", "draft_vocab_size": TOKENS, "fc_norm": True}
    settings |= {"eagle_aux_hidden_state_layer_ids": taps}
    write(
        out / "eagle3",
        settings | {"transformer_layer_config": config.to_diff_dict()},
        eagle | {"lm_head.weight": output, "d2t": tokens - torch.arange(TOKENS)},
    )
    medusa = fit_medusa(corpus, output).state_dict()
    write(
        out / "medusa",
        {"model_type": "medusa", "vocab_size": shape.vocabulary},
        {f"blocks.{name.replace('.', '.layers.0.')}": value for name, value in medusa.items()}
        | {"lm_heads.0.weight": SOFTER * output, "token_map": tokens},
    )
    (out / "heads.toml").write_text(POOL.format(target))


if __name__ == "__main__":
    typer.run(main)
