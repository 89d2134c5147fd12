"""Which checkpoints the native executor can run."""

from specrouter.models.checkpoint import Checkpoint

FORMATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def obstacle(checkpoint: Checkpoint) -> str | None:
    """Why it cannot run this one, if it cannot."""
    config = checkpoint.config
    if config.model_type != "llama":
        return f"its architecture is {config.model_type}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if config.rope_parameters["rope_type"] != "default":
        return f"its RoPE scaling is {config.rope_parameters['rope_type']}"
    if config.attention_bias or config.mlp_bias:
        return "it has biases"
    types = {tensor.dtype for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2}
    if len(types) != 1 or not types <= FORMATS.keys():
        return f"its weights are {' and '.join(sorted(types))}"
    widths = (config.hidden_size, config.intermediate_size, checkpoint.heads * checkpoint.head_dim)
    if checkpoint.head_dim % 16 or any(width % 32 for width in widths):
        return "its widths are not multiples of 32, or its heads' of 16"
    return None
