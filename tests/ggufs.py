"""Tiny GGUF files, and random weights of every type."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests import tiny

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
WIDE["initializer_range"] = 0.05

# Where a block has its float16 scale, and its minimum with the ratio that centres the weights.
_SCALES = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
_MINIMUMS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
# Types whose blocks begin with scales of one byte: how many, and a range that gives usual weights.
_SMALL_SCALES = {"MXFP4": (1, 120, 121), "NVFP4": (4, 4, 12)}


def random_rows(dtype, outputs, inputs, seed=0, spread=0.05):
    """As a file stores them. Every level and small scale occurs, the extreme ones included."""
    rng, kind = np.random.default_rng(seed), Type[dtype]
    size, length = gguf.GGML_QUANT_SIZES[kind]
    if size == 1:
        weights = rng.normal(0, spread, (outputs, inputs)).astype(np.float32)
        return gguf.quantize(weights, kind).view(np.uint8)
    blocks = rng.integers(256, size=(outputs * inputs // size, length), dtype=np.uint8)
    if dtype in _SMALL_SCALES:
        count, lowest, highest = _SMALL_SCALES[dtype]
        blocks[:, :count] = rng.integers(lowest, highest + 1, (len(blocks), count))
        return blocks.reshape(outputs, -1)
    place, scales = _SCALES.get(dtype, 0), rng.uniform(0.5, 1, (len(blocks), 1))
    scales *= rng.choice([-1, 1], scales.shape)

    def scaled(by):
        halves = np.float16(scales * by * ([1, _MINIMUMS[dtype]] if dtype in _MINIMUMS else 1))
        if dtype == "IQ1_M":  # Its scale is cut into the top halves of four bytes.
            quarters = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | quarters << 4
        else:
            blocks[:, place : place + 2 * halves.shape[1]] = halves.view(np.uint8)
        return blocks.reshape(outputs, -1)

    return scaled(spread / gguf.dequantize(scaled(1), kind).std())


def write(path, model, types=None, metadata=(), tensors=(), **options):
    """Saves a transformers model as llama.cpp's converter would.

    `types` gives each matrix's type from its name. Its weights are then random ones of that type,
    in `model` too. A value of None in `metadata` or `tensors` leaves that entry out.
    """
    config, family = model.config, model.config.model_type
    writer = gguf.GGUFWriter(path, family, **options)
    words = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]["vocab"]
    words = [*words, *(f"[PAD{i}]" for i in range(len(words), config.vocab_size))]
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    entries = {
        f"{family}.block_count": config.num_hidden_layers,
        f"{family}.context_length": config.max_position_embeddings,
        f"{family}.embedding_length": config.hidden_size,
        f"{family}.feed_forward_length": config.intermediate_size,
        f"{family}.attention.head_count": config.num_attention_heads,
        f"{family}.attention.head_count_kv": config.num_key_value_heads,
        f"{family}.attention.key_length": dim,
        f"{family}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        f"{family}.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(words) - 2),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": tiny.END,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }
    for key, value in (entries | dict(metadata)).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names, stored = gguf.get_tensor_name_map(numbers[family], config.num_hidden_layers), {}
    for seed, (name, weight) in enumerate(model.named_parameters()):
        dtype = types(name) if types and weight.dim() == 2 else "F32"
        data = weight.detach().numpy()
        if dtype != "F32":
            data = random_rows(dtype, *weight.shape, seed)
            weight.detach().numpy()[:] = gguf.dequantize(data, Type[dtype])
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data[np.arange(len(data)).reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()]
        stored[names.get_name(name, (".weight", ".bias"))] = data, Type[dtype]
    for name, entry in (stored | dict(tensors)).items():
        if entry:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    return _finish(writer, path)


def rewrite(original, path, metadata=(), tensors=()):
    """A copy of a file of float32. `tensors` has arrays, or None, as `metadata` has values."""
    reader = gguf.GGUFReader(original)
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    fields |= dict(metadata)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        if value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in (tensors_of(original) | dict(tensors)).items():
        if data is not None:
            writer.add_tensor(name, data)
    return _finish(writer, path)


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mixed(name):
    """As in a Q4_K_M file, with types that differ within one layer's queries, keys and values."""
    return "Q6_K" if any(part in name for part in ("v_proj", "down", "embed")) else "Q4_K"
