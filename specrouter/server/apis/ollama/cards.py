"""How Ollama's API describes a model. None of it needs the model to be loaded."""

import re

from specrouter.catalogue.entry import Entry
from specrouter.server.apis.ollama.replies import timestamp
from specrouter.server.dialects import Json

_THINKS = re.compile(r"think|reasoning_(content|effort)")


def card_of(entry: Entry) -> Json:
    facts = entry.facts
    scale, unit = (1e9, "B") if facts.parameters >= 1e9 else (1e6, "M")
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": timestamp(facts.modified),
        "size": facts.size,
        "digest": facts.digest,
        "details": {
            "parent_model": "",
            "format": facts.format,
            "family": facts.family,
            "families": [facts.family],
            "parameter_size": f"{facts.parameters / scale:.1f}{unit}",
            "quantization_level": facts.precision,
        },
        "capabilities": _capabilities(entry),
    }


def description_of(entry: Entry, context: int) -> Json:
    facts, card = entry.facts, card_of(entry)
    return {
        **{key: card[key] for key in ("modified_at", "details", "capabilities")},
        "modelfile": "",
        "parameters": f"num_ctx {context}",
        "template": facts.template,
        "model_info": {
            "general.architecture": facts.family,
            "general.basename": entry.spec.name,
            "general.parameter_count": facts.parameters,
            f"{facts.family}.context_length": context,
            f"{facts.family}.embedding_length": facts.width,
        },
    }


def _capabilities(entry: Entry) -> list[str]:
    if entry.task != "generate":
        return ["embedding"] if entry.task == "embed" else ["rerank"]
    template = entry.facts.template
    # A model whose template has no place for tools is told of them in words.
    return [
        "completion",
        *["tools"] * bool(template),
        *["thinking"] * bool(_THINKS.search(template)),
    ]
