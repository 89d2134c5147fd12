"""Real but tiny models with random weights, and a way to run requests on them round by round."""

import copy
import os
from dataclasses import replace
from functools import partial

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from specrouter.backends.opening import open_pool
from specrouter.engine.assembly import assemble
from specrouter.engine.options import Options
from specrouter.engine.request import Output
from specrouter.errors import SpecRouterError
from specrouter.library import open_cache
from specrouter.models.executor import PAGE_SIZE, Span
from specrouter.models.pool_file import choose_pool
from specrouter.routing.latency import ROWS, Latency
from specrouter.routing.profile import Profile

# Side by side, workers whose idle threads spin would take each other's cores.
THREADS = 1 if "PYTEST_XDIST_WORKER" in os.environ else None
END = 0
VOCABULARY = 258  # Two special tokens and every byte. Not a multiple of any panel.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{{ speaker | default('assistant') }}: {% endif %}"
)
POOL = """
[target]
name = "big"
model = "big"

[[drafters]]
name = "far"
model = "far"
quantization = "int8"

[[drafters]]
name = "near"
model = "near"

[[drafters]]
name = "twin"
model = "big"

[[drafters]]
from_target = true
quantization = "int4"

[[drafters]]
from_target = true
layers = 2
"""


def tokenizer(reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    inner = Tokenizer(models.BPE({t: i for i, t in enumerate(["</s>", "<s>", *alphabet])}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", bos_token="<s>", chat_template=TEMPLATE
    )


def model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "eos_token_id": END,
        "bos_token_id": 1,
    }
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | changes))
    for name, weight in built.named_parameters():
        if weight.dim() == 1:  # They start all alike, which would hide a mix-up.
            weight.data += 0.2 * torch.randn_like(weight)
        if name.endswith("_proj_bias") or (kind == "nemotron_h" and name.endswith("gate.weight")):
            weight.data.normal_(std=0.2)
        if kind == "gpt_oss" and name.endswith("gate_up_proj"):  # Enough to be clamped.
            weight.data *= 3
        if kind == "gemma4_text" and "q_norm" in name:  # Its scores have no other scale.
            weight.data *= len(weight) ** -0.5
        if name.endswith("A_log"):  # A state that lasts, so that a fault in it shows.
            weight.data = 1.5 * torch.randn_like(weight) - 3
    for name, buffer in built.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
        if name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.normal_(std=0.2)
    return built.eval()


_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
_WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = {"num_hidden_layers": 4, "head_dim": 16, **_WINDOWS}
_GEMMA4 = {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, **_GEMMA}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_GRANITE4 = {"layer_types": ["attention"] * 3, "mamba_n_heads": 8, **_GRANITE}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "factor": 2.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
_GROWING = {"factor": 16.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}
_GRANITE4_H = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_d_state": 32,
    "mamba_n_heads": 8,
    "shared_intermediate_size": 96,
    "position_embedding_type": "nope",
    **_GRANITE,
}
_NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32}
_NEMOTRON_MOE = {
    "hybrid_override_pattern": "ME*EM",
    "num_hidden_layers": 5,
    "n_groups": 4,
    "n_routed_experts": 6,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
    **_MOE,
    **_NEMOTRON,
}
_LFM2 = {"layer_types": ["conv", "full_attention", "conv"]}
TRITON_FAMILIES = {
    "llama3": (
        "llama",
        {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": _YARN, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN | _GROWING | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "smollm3": ("smollm3", {"pad_token_id": 0, "num_hidden_layers": 5}),
    "granite3": ("granite", _GRANITE),
    "granite3_moe": ("granitemoe", {"num_local_experts": 5, "num_experts_per_tok": 3, **_GRANITE}),
    "granite4": (
        "granitemoehybrid",
        {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 96,
            "position_embedding_type": "rope",
            **_GRANITE4,
        },
    ),
    "phi3": ("phi3", {"pad_token_id": 0, "sliding_window": 20}),
    "phi4": (
        "phi3",
        {
            "pad_token_id": 0,
            "rope_parameters": _LONG_ROPE,
            "original_max_position_embeddings": 256,
            "tie_word_embeddings": True,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    ),
    "gemma4": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 2.0,
            **_GEMMA4,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            **_GEMMA4,
        },
    ),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 5, "norm_topk_prob": True, **_MOE}),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {"num_experts": 5, "shared_expert_intermediate_size": 96, **_MOE, **_HYBRID},
    ),
    "qwen3_next_moe": (
        "qwen3_next",
        {"num_experts": 5, "shared_expert_intermediate_size": 96, **_MOE, **_HYBRID},
    ),
}
# torch cannot roll these back.
CPU_FAMILIES = {
    "granite4_h": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, **_GRANITE4_H},
    ),
    "granite4_h_moe": (
        "granitemoehybrid",
        {"num_local_experts": 5, "num_experts_per_tok": 2, **_GRANITE4_H},
    ),
    "lfm2": ("lfm2", {"block_multiple_of": 32, **_LFM2}),
    "lfm2_moe": ("lfm2_moe", {"num_experts": 5, "num_dense_layers": 1, **_MOE, **_LFM2}),
    "nemotron_h": (
        "nemotron_h",
        {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5, "n_groups": 2, **_NEMOTRON},
    ),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron_h_latent_moe": ("nemotron_h", {"moe_latent_size": 32, **_NEMOTRON_MOE}),
}
NATIVE_FAMILIES = (
    TRITON_FAMILIES
    | CPU_FAMILIES
    | {
        "gpt_oss": (
            "gpt_oss",
            {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 9},
        ),
        "olmo2": ("olmo2", {}),
        "olmo3": (
            "olmo3",
            {
                "num_hidden_layers": 4,
                "sliding_window": 9,
                "rope_parameters": {
                    "full_attention": _YARN,
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                },
            },
        ),
    }
)
FAMILIES = NATIVE_FAMILIES | {
    "gemma2": (
        "gemma2",
        {
            "head_dim": 24,
            "sliding_window": 9,
            "attn_logit_softcapping": 0.3,
            "query_pre_attn_scalar": 9,
        },
    ),
    "phi": ("phi", {}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}


def family(name, **more):
    """With transformers' plain attention: its default ignores soft caps."""
    kind, changes = FAMILIES[name]
    built = model(kind, **copy.deepcopy(changes) | more)
    built.set_attn_implementation("eager")
    return built


def blurred(original, amount, seed):
    """A copy that agrees with the original less as `amount` grows."""
    torch.manual_seed(seed)
    changed = copy.deepcopy(original)
    for weight in changed.parameters():
        weight.data += amount * weight.data.std() * torch.randn_like(weight)
    return changed


def save(built, folder, words=None, **options):
    built.save_pretrained(folder, **options)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def write_pools(folder, big=None):
    """`big`, the drafters `near` and `far`, and pool files with every kind of model."""
    big = big or model()
    save(big, folder / "big")
    save(blurred(big, 0.03, 1), folder / "near")
    save(blurred(big, 0.08, 2), folder / "far")
    (folder / "tiny.toml").write_text(POOL)
    (folder / "classical.toml").write_text('rule = "classical"\n' + POOL)
    return folder


OTHER_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{{ '' }}{% endif %}"
)
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def merging(merges, template=TEMPLATE, markers=("</s>", "<s>")):
    """Every byte, and these longer tokens."""
    names = [*markers, *ALPHABET, *map("".join, merges)]
    inner = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=markers[0], bos_token=markers[1], chat_template=template
    )


def write_foreign_pool(folder):
    """Half of the target's tokens take the drafters two to four of theirs."""
    merges = [(a, b) for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"]
    merges = [("a", "b"), ("c", "d"), ("ab", "cd"), *(m for m in merges if m[0] not in "ac")]
    size = VOCABULARY + len(merges)
    save(model(vocab_size=size), folder / "big", merging(merges))
    other = merging([("x", "y"), ("b", "b")], OTHER_TEMPLATE, ("<end>", "<start>"))
    save(model(seed=1, vocab_size=264), folder / "plain", other)
    save(family("mistral", vocab_size=264), folder / "windowed", other)
    save(family("qwen3_5"), folder / "recurrent", tokenizer(reverse=True))
    return [folder / name for name in ("big", "plain", "windowed", "recurrent")]


def span(tokens, start, end, pages, wanted=None):
    positions = list(range(start, end))
    slots = [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
    return Span(
        tokens[start:end], positions, slots, pages, end - start if wanted is None else wanted
    )


def latency(one_row, per_row):
    return Latency([max(one_row, per_row * rows) for rows in ROWS])


def pool_of(target, *drafts, **options):
    return open_pool(choose_pool(None, str(target), list(map(str, drafts))), **options)


class Bench:
    """A scheduler on this thread. Its profile is set, not timed: drafting is cheap in it."""

    def __init__(self, pool, pages=None, max_requests=None, **options):
        self.pool = pool
        local_limits = {
            name: replace(b, max_requests=max_requests or b.max_requests)
            for name, b in pool.local_limits.items()
        }
        sized = replace(pool, pages=pages or pool.pages, local_limits=local_limits)
        self.cache = open_cache(sized, Options(**options))
        times = {name: latency(2 + 2 * i, 0.2) for i, name in enumerate(pool.models)}
        self.profile = Profile(times | {pool.target: latency(100, 8)})
        self.profile.observe_pass = self._count
        self.scheduler = assemble(pool, self.cache, self.profile, Options(**options))
        self.passes = []  # (model, rows)
        self.heard = {}

    def add(self, *requests):
        for request in requests:
            self.heard[request] = []
            self.scheduler.add(request, partial(list.append, self.heard[request]))

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.queue:
                return
            self.scheduler.run_round()
        raise AssertionError("the requests never finished")

    def run(self, *requests):
        self.add(*requests)
        self.finish()
        return [self.output(request) for request in requests]

    def output(self, request):
        for piece in self.heard[request]:
            if isinstance(piece, SpecRouterError):
                raise piece
        return Output.join(self.heard[request])

    def rows(self, name):
        return [rows for passed, rows in self.passes if passed == name]

    def assert_no_leak(self):
        self.scheduler.prober.abandon()
        local = self.cache.local.values()
        assert all(each.unpromised == each.pages.size for each in local)
        for pool in (*self.cache.pools.values(), *(p for n in local for p in (n.pages, n.states))):
            assert pool.is_whole()
            assert pool.available == pool.size

    def _count(self, name, shape, ms):
        self.passes.append((name, shape.rows))
        self.profile.observed_ms += float(self.profile.pass_ms(name, shape.rows))
