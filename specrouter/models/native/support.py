"""Which checkpoints the native executor can run."""

from importlib import import_module

from specrouter.models.checkpoint import Checkpoint

FORMATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# Within a checkpoint's context, none of these depends on the length of the sequence.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


def is_built() -> bool:
    try:
        import_module("specrouter.models.native._core")
    except ImportError:
        return False
    return True


def obstacle(checkpoint: Checkpoint, dtype: str = "auto") -> str | None:
    """Why it cannot run this one, if it cannot."""
    config = checkpoint.config
    if not is_built():
        return "the C++ extension is missing (install a C++20 compiler, then SpecRouter again)"
    if checkpoint.architecture not in _ARCHITECTURES:
        return f"its architecture is {checkpoint.architecture}"
    if checkpoint.quantised:
        return "its checkpoint is already quantised"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        return "its rotary embedding is of an unusual kind"
    types = {tensor.dtype for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2}
    if len(types) != 1 or not types <= FORMATS.keys():
        return f"its weights are {' and '.join(sorted(types))}"
    if dtype not in ("auto", FORMATS[types.pop()]):
        return f"its weights are not stored as {dtype}"
    widths = (config.hidden_size, config.intermediate_size, checkpoint.heads * checkpoint.head_dim)
    if checkpoint.head_dim % 16 or any(width % 32 for width in widths):
        return "its widths are not multiples of 32, or its heads' of 16"
    return None
