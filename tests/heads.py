"""A tiny target and head of each kind, in its published format, with a reference for its drafts.

A reference takes a text and how many of its positions the target has computed, and gives the
head's logits for the token after that text.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaConfig, Qwen3Config
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

from specrouter.models.arrays import NEVER
from tests import tiny


class Made(NamedTuple):
    target: Path
    head: Path | None
    reference: Callable[[list[int], int], torch.Tensor]


def states_of(target, tokens, **options):
    output = target.model(torch.tensor([tokens]), output_hidden_states=True, **options)
    return [each[0].bfloat16().float() for each in output.hidden_states], output


def shaken(module):
    for weight in module.parameters():
        weight.data = 0.15 * torch.randn_like(weight) + (weight.dim() == 1)
    return module.eval()


def write(folder, config, tensors, file="model.safetensors"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: value.detach().clone() for name, value in tensors.items()}, folder / file)
    return folder


def mtp(folder, family="qwen3_5"):
    target = tiny.family(family, layer_types=["linear_attention", *["full_attention"] * 2])
    tiny.save(target, folder / "target")
    target.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    head = MtpModel(target, 1).eval()
    names = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "post_norm": "norm",
        "mtp_block": "layers.0",
    }
    tensors = load_file(file := folder / "target" / "model.safetensors")
    for name, weight in head.layers[0].named_parameters():
        weight.data = 0.15 * torch.randn_like(weight)
        module, _, rest = name.partition(".")
        tensors[f"mtp.{names[module]}.{rest}"] = weight.data
    save_file(tensors, file)

    def reference(tokens, known):
        states = states_of(target, tokens[:known])[0][-1]
        for end in range(known + 1, len(tokens) + 1):
            positions = torch.arange(1, end).expand(1, 1, -1)
            hidden = head.forward_layer(
                0, states[None], positions, None, torch.tensor([tokens[1:end]])
            )
            states = torch.cat([states, hidden[0, -1:]])
        return target.lm_head(states[-1])

    return Made(folder / "target", None, reference)


def medusa(folder, style="authors", family="llama3"):
    """vLLM's format here has one output matrix for some of the tokens, and two blocks a head."""
    target, by_authors = tiny.family(family), style == "authors"
    blocks = [
        [shaken(torch.nn.Linear(64, 64, by_authors)) for _ in range(2 - by_authors)]
        for _ in range(3)
    ]
    tokens = torch.arange(tiny.VOCABULARY) if by_authors else torch.randperm(tiny.VOCABULARY)[:200]
    outputs = [0.15 * torch.randn(len(tokens), 64) for _ in blocks]
    pattern = "{}.{}.linear.{}" if by_authors else "blocks.{}.layers.{}.{}"
    tensors = {
        pattern.format(head, index, name): value
        for head, layers in enumerate(blocks)
        for index, layer in enumerate(layers)
        for name, value in layer.state_dict().items()
    }
    if by_authors:
        tensors |= {f"{head}.1.weight": output for head, output in enumerate(outputs)}
        config = {"medusa_num_heads": 3, "medusa_num_layers": 1}
        head = write(folder / "head", config, tensors, "medusa_lm_head.safetensors")
    else:
        tensors |= {"lm_heads.0.weight": outputs[0], "token_map": tokens}
        head = write(folder / "head", {"model_type": "medusa", "vocab_size": 258}, tensors)

    def reference(text, known):
        output = target.base_model(torch.tensor([text[:known]])).last_hidden_state
        state, depth = output[0, -1].bfloat16().float(), min(2, len(text) - known - 1)
        for layer in blocks[depth]:
            state = state + torch.nn.functional.silu(layer(state))
        return spread(outputs[depth * by_authors] @ state, tokens)

    return Made(tiny.save(target, folder / "target"), head, reference)


def spread(logits, tokens):
    return torch.full((tiny.VOCABULARY,), NEVER).index_put((tokens,), logits)


def eagle3(folder, style="authors"):
    """Built from transformers' Llama. By default `speculators` has a window and one norm of the
    states. With "options" it has a norm for each, and lists a rope for each kind of layer."""
    target, by_authors = tiny.family("qwen3", num_hidden_layers=6), style == "authors"
    settings = {"vocab_size": 258, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    settings |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4 if by_authors else 300.0}
    config = LlamaConfig(**settings, rope_parameters=rope, attn_implementation="sdpa")
    head, layer = torch.nn.Module(), llama.LlamaDecoderLayer(config, 0)
    for name, outputs in {"q_proj": 64, "k_proj": 32, "v_proj": 32}.items():
        setattr(layer.self_attn, name, torch.nn.Linear(128, outputs, bias=False))
    layer.hidden_norm, head.norm = llama.LlamaRMSNorm(64), llama.LlamaRMSNorm(64)
    head.fc, head.lm_head = torch.nn.Linear(192, 64, False), torch.nn.Linear(64, 200, False)
    if by_authors:
        head.midlayer, taps, table = layer, [2, 3, 3], target.model.embed_tokens
        written = settings | {"model_type": "llama", "rope_theta": 1e4, "rope_scaling": None}
    else:
        head.layers, taps = torch.nn.ModuleList([layer]), [0, 2, 5]
        head.embed_tokens = table = torch.nn.Embedding(258, 64)
        written = {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": taps}
        written |= {"norm_before_residual": True, "norm_output": True}
        written |= {"norm_before_fc": style != "options", "fc_norm": style == "options"}
        layers = config.to_diff_dict() | {"layer_types": ["sliding_attention"], "sliding_window": 7}
        written["transformer_layer_config"] = layers | {"use_sliding_window": True}
        if style == "options":
            head.fc_norm = torch.nn.ModuleList(llama.LlamaRMSNorm(64) for _ in taps)
            ropes = {"sliding_attention": rope, "full_attention": rope | {"rope_theta": 1e6}}
            written["transformer_layer_config"]["rope_parameters"] = ropes
        else:
            head.input_norm = llama.LlamaRMSNorm(192)
    tokens = torch.randperm(258)[:200].sort().values
    tensors = shaken(head).state_dict() | {"d2t": tokens - torch.arange(200)}
    tensors["t2d"] = torch.isin(torch.arange(258), tokens)
    rotary = llama.LlamaRotaryEmbedding(config)

    def reference(text, known):
        states = [states_of(target, text[:known])[0][tap] for tap in taps]
        if style == "options":
            states = [norm(each) for norm, each in zip(head.fc_norm, states, strict=True)]
        states = torch.cat(states, dim=1)
        states = head.fc(head.input_norm(states) if style == "speculators" else states)
        for end in range(known + 1, len(text) + 1):
            normed = layer.hidden_norm(states)
            both = torch.cat([layer.input_layernorm(table(torch.tensor(text[1:end]))), normed], 1)
            angles = rotary(both, torch.arange(end - 1)[None])
            age = torch.arange(end - 1)[:, None] - torch.arange(end - 1)
            mask = None if by_authors else ((age >= 0) & (age < 7))[None, None]
            [attended], _ = layer.self_attn(both[None], angles, mask)
            stream = (states if by_authors else normed) + attended
            stream = (stream + layer.mlp(layer.post_attention_layernorm(stream)))[-1:]
            states = torch.cat([states, stream if by_authors else head.norm(stream)])
        return spread(head.lm_head(head.norm(stream))[0], tokens)

    saved = write(folder / "head", written | {"draft_vocab_size": 200}, tensors)
    return Made(tiny.save(target, folder / "target"), saved, reference)


def assistant(folder, family="gemma4"):
    """Clusters are left to the dense target, and a full layer's keys as values to the other."""
    target = tiny.family(family)
    text = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 9}
    text |= {"head_dim": 16, "global_head_dim": 32}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    if family != "gemma4":
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=text | {"model_type": "gemma4_text"},
        backbone_hidden_size=64,
        use_ordered_embeddings=family == "gemma4",
        num_centroids=6,
        centroid_intermediate_top_k=5,
    )
    head = shaken(AutoModelForCausalLM.from_config(config))
    for layer in head.model.layers:
        layer.layer_scalar.uniform_(0.6, 1.2)
        layer.self_attn.q_norm.weight.data *= 0.25
    if head.masked_embedding:
        head.masked_embedding.token_ordering.copy_(torch.randperm(258))
    head.save_pretrained(folder / "head")

    def reference(tokens, known):
        states, output = states_of(target, tokens[:known], return_shared_kv_states=True)
        shared, state = dict(output.shared_kv_states), states[-1][None, -1:]
        # As much as transformers' cache keeps of a window.
        shared["sliding_attention"] = tuple(kv[:, :, -8:] for kv in shared["sliding_attention"])
        for token in tokens[known:]:
            both = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], dim=-1)
            output = head(
                inputs_embeds=both, position_ids=torch.tensor([[known]]), shared_kv_states=shared
            )
            state = output.last_hidden_state
        logits = output.logits[0, 0]
        return logits.where(logits > logits.min(), NEVER) if head.masked_embedding else logits

    return Made(tiny.save(target, folder / "target"), folder / "head", reference)


DFLASH = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "sliding_window": 12}
DFLASH |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def dflash_network(layer_types):
    """transformers' own class, and its tensors as the other formats name them."""
    own = {"target_layer_ids": [0, 2], "mask_token_id": 5, "block_size": 6}
    config = AutoConfig.for_model(
        "muse_glimmer_assistant", **DFLASH, **own, layer_types=layer_types
    )
    head = shaken(AutoModel.from_config(config))
    names = {
        "encoder.fc.weight": "fc.weight",
        "encoder.output_norm_enc.weight": "hidden_norm.weight",
    }
    return head, own, {names.get(name, name): value for name, value in head.state_dict().items()}


def filled_block(head, target, text, known, causal):
    """Only a layer with a window is ever causal."""
    states = states_of(target, text[:known])[0]
    block = target.model.embed_tokens.weight[None, [text[known], *[5] * 5]]
    age = torch.arange(known, known + 6)[:, None] - torch.arange(known + 6)
    window = (age < 12) & (age >= (0 if causal else -5))
    masks = {"full_attention": age < 512, "sliding_attention": window}
    masks = {kind: mask[None, None] for kind, mask in masks.items()}
    return head(block, torch.cat([states[1], states[3]], dim=1)[None], masks).last_hidden_state[0]


def dflash(folder, style="authors"):
    """The first layer has a window, which is causal in its authors' format."""
    target, by_authors = tiny.family("qwen3", num_hidden_layers=4), style == "authors"
    head, own, tensors = dflash_network(kinds := ["sliding_attention", "full_attention"])
    if by_authors:
        written = DFLASH | {"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}
        written |= {"dflash_config": own, "use_sliding_window": True, "vocab_size": 258}
        written |= {"rms_norm_eps": head.config.rms_norm_eps, "max_position_embeddings": 512}
        written |= {"rope_theta": head.config.rope_parameters["rope_theta"], "layer_types": kinds}
        write(folder / "head", written, tensors)
    else:
        head.save_pretrained(folder / "head")

    def reference(text, known):
        block = filled_block(head, target, text, known, causal=by_authors)
        return target.lm_head(block[min(5, len(text) - known)])

    return Made(tiny.save(target, folder / "target"), folder / "head", reference)


def speculators_dflash(folder, usual=True, family="gemma3"):
    """Usually its windows are causal, and it has some of the target's outputs. The other one has
    them all, sees ahead, drafts from its first row too, and is for a target that scales tokens."""
    target = (
        tiny.family("qwen3", num_hidden_layers=4)
        if usual
        else tiny.family(family, num_hidden_layers=6)
    )
    head, _, tensors = dflash_network(kinds := ["sliding_attention"] * 2)
    same = {key: getattr(head.config, key) for key in ("rms_norm_eps", "rope_parameters")}
    layers = Qwen3Config(
        **DFLASH, **same, vocab_size=258, use_sliding_window=True, layer_types=kinds
    )
    tokens = torch.randperm(258)[: 200 if usual else 258].sort().values
    outputs = target.lm_head.weight[tokens]
    if usual:
        tensors |= {"d2t": tokens - torch.arange(200), "t2d": torch.isin(torch.arange(258), tokens)}
        tensors["lm_head.weight"] = outputs
    written = {"speculators_model_type": "dflash", "draft_vocab_size": len(tokens), "block_size": 6}
    written |= {"transformer_layer_config": layers.to_diff_dict(), "mask_token_id": 5}
    written |= {"aux_hidden_state_layer_ids": [1, 3], "target_hidden_size": None}
    written |= {"sliding_window_non_causal": not usual, "sample_from_anchor": not usual}

    def reference(text, known):
        block = filled_block(head, target, text, known, causal=usual)
        return spread(outputs @ block[min(5, len(text) - known - (not usual))], tokens)

    saved = write(folder / "head", written, tensors)
    return Made(tiny.save(target, folder / "target"), saved, reference)


KINDS = {
    "mtp": mtp,
    "mtp with experts": lambda folder: mtp(folder, "qwen3_5_moe"),
    "medusa": medusa,
    "vllm's medusa on a recurrent target": lambda folder: medusa(folder, "vllm", "qwen3_5"),
    "eagle3": eagle3,
    "speculators' eagle3": lambda folder: eagle3(folder, "speculators"),
    "speculators' eagle3 with its options": lambda folder: eagle3(folder, "options"),
    "dflash": dflash,
    "transformers' dflash": lambda folder: dflash(folder, "transformers"),
    "speculators' dflash": speculators_dflash,
    "speculators' dflash with its options": lambda folder: speculators_dflash(folder, False),
    "assistant": assistant,
    "assistant of a mixture": lambda folder: assistant(folder, "gemma4_moe"),
}
