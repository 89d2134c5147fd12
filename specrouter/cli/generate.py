"""`specrouter generate`"""

import sys
from typing import Annotated

import typer

from specrouter.cli import flags
from specrouter.cli.display import Display
from specrouter.cli.local_or_remote import answerer_for
from specrouter.errors import SetupError
from specrouter.files import decoded


def generate(
    command: typer.Context,
    prompt: Annotated[str, typer.Argument(help="What to ask, or - for standard input.")],
    pool: flags.PoolOption = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    url: flags.Url = None,
    api_key: flags.ClientKey = None,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    quiet: flags.Quiet = False,
    colour: flags.Colour = False,
    max_model_len: flags.MaxModelLen = None,
    kv_memory: flags.KvMemory = None,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    kv_dtype: flags.KvDtype = "auto",
    hub_kernels: flags.HubKernels = False,
    state_dir: flags.StateDir = None,
) -> None:
    """Stream one chat answer, then show the chain used and its speed."""
    if prompt == "-":
        data = sys.stdin.buffer.read() if sys.stdin else b""
        prompt = decoded(data, "standard input").rstrip("\n")
        if not prompt.strip():
            raise SetupError("standard input is empty; pipe a prompt in, or give one in place of -")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    display = Display(colour, quiet)
    with answerer_for(command) as answerer:
        if system and not answerer.can_chat:
            raise SetupError(f"{answerer.name} has no chat template; leave out --system")
        display.show(answerer.stream(messages if answerer.can_chat else prompt))
    display.report()
