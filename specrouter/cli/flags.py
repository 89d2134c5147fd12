"""Options that several commands share. Each can also come from a SPECROUTER_* variable."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from specrouter.errors import SetupError

POOL_HELP = (
    "A model (a GGUF file, owner/repo:Q4_K_M, a hub id, a folder or Ollama's name:tag), a pool "
    "file, or a shipped pool such as smollm2, the default."
)


def option(name: str, description: str, **settings: Any) -> Any:
    variable = "SPECROUTER_" + name.split("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, help=description, envvar=variable, show_envvar=False, **settings)


Pool = Annotated[
    str | None, typer.Argument(help=POOL_HELP, envvar="SPECROUTER_POOL", show_envvar=False)
]
PoolOption = Annotated[str | None, option("--pool", POOL_HELP)]
Target = Annotated[
    str | None,
    option("--target", "The model whose answers you want, in place of a pool."),
]
Drafts = Annotated[
    list[str] | None,
    option("--draft", "A small model or a head that drafts for the model. Repeatable."),
]
Quantization = Annotated[
    str | None, option("--quantization", "int8, int6 or int4, for a target that is not quantised.")
]
Threads = Annotated[int | None, option("--threads", "CPU threads. By default, one for each core.")]
Backend = Annotated[str, option("--backend", "auto, native, triton or torch.")]
InstructionSet = Annotated[
    str | None, option("--instruction-set", "The native kernels to use. By default, the fastest.")
]
HubKernels = Annotated[
    bool,
    option(
        "--hub-kernels/--no-hub-kernels",
        "Whether transformers may download kernels from the hub and run them.",
    ),
]
MaxModelLen = Annotated[
    int | None, option("--max-model-len", "The most tokens in a prompt and its answer.")
]
KvMemory = Annotated[str | None, option("--kv-memory", "Memory for all KV caches, such as 4GiB.")]
KvDtype = Annotated[
    str,
    option("--kv-dtype", "auto, or int8 for a KV cache of half the size, which changes answers."),
]
Prompts = Annotated[
    Path | None,
    option("--prompts", "A file of text, CSV, TSV, JSON or JSON Lines. By default, built-in ones."),
]
StateDir = Annotated[
    Path | None,
    option("--state-dir", "For profiles and admin settings. By default ~/.local/state/specrouter."),
]

# Those of `generate` and `chat`.
Url = Annotated[
    str | None, option("--url", "Instead of a pool: a running server, such as localhost:8000.")
]
ClientKey = Annotated[str | None, option("--api-key", "The key of the server at --url.")]
System = Annotated[str | None, option("--system", "The system message.")]
MaxTokens = Annotated[
    int | None, option("--max-tokens", "By default, until the answer ends.", min=1)
]
Temperature = Annotated[float, option("--temperature", "0 is greedy.", min=0)]
Seed = Annotated[int | None, option("--seed", "Makes a sampled answer repeatable.")]
Quiet = Annotated[bool, option("--quiet", "Print only the answer, and any warnings.")]
Colour = Annotated[bool, option("--colour", "Colour each token by the level that proposed it.")]


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise SetupError(f"{text!r} is not a size; write it like 512MiB or 4GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def optional_size(text: str | None) -> int | None:
    return parse_size(text) if text else None


def is_typed(command: typer.Context, name: str) -> bool:
    """What is typed comes before what a variable says."""
    source = command.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
