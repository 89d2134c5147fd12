"""Decides whether transformers may run a checkpoint that is quantised."""

from typing import Any

from specrouter.errors import SetupError, first_line
from specrouter.models.sources.source import WIDENABLE

# These run only code that is installed. The others' kernels, or their libraries' (bitsandbytes and
# GPTQModel among them), come from the hub. A method that is not known counts as one of those.
_SELF_CONTAINED = ("bitnet", "compressed-tensors", "gemma", "hqq", "quanto", "torchao")


def checked_method(name: str, config: Any, hub_kernels: bool) -> str:
    """That of the checkpoint's quantisation, or nothing if it has none."""
    configs = config, config.get_text_config(decoder=True)  # transformers looks in both.
    found = (getattr(each, "quantization_config", None) for each in configs)
    if not (settings := next(filter(None, found), None)):
        return ""
    from transformers.quantizers.auto import AutoHfQuantizer

    method = str(settings.get("quant_method", "bitsandbytes"))
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # transformers goes by these.
        method = "bitsandbytes"
    if method in WIDENABLE:
        return method
    if not hub_kernels and method not in _SELF_CONTAINED:  # Its library may fetch when imported.
        raise SetupError(
            f"running the {method:.40} weights of {name} may download kernels from the hub and run "
            "them; allow that with --hub-kernels, or use the model's GGUF file or whole weights"
        )
    try:
        quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except (ImportError, ValueError, RuntimeError) as error:
        cause = first_line(error)
        raise SetupError(f"cannot run the {method} weights of {name}: {cause}") from error
    return method
