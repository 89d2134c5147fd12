"""What programs can rely on, as lines of text. `python -m tests.formats.surface` prints them."""

import dataclasses
import inspect
import re
import tempfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import torch
import typer
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import specrouter
from specrouter.cli.app import app
from specrouter.server.app import create_app

SAMPLINGS = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"seed": 3, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"seed": 4, "guided_regex": "[a-m ]{30}", "logit_bias": {70: 2}},
]


def write_model(folder):
    """Its own, with numpy's numbers: the released answers must not move with the other tests."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=2, **shape))
    rng = np.random.RandomState(0)
    for name, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(rng.normal("norm" in name, 0.2, weight.shape)).float()
    model.save_pretrained(folder)
    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}>"
    )
    tokenizer.save_pretrained(folder)


def python():
    for name in specrouter.__all__:
        thing = getattr(specrouter, name)
        yield from (f"class {name} is {base.__name__}" for base in thing.__mro__)
        if dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
            members = [("fields", thing)]
        else:
            members = [(n, m) for n, m in vars(thing).items() if inspect.isfunction(m)]
        for member, function in members:
            if member == "__init__" or not member.startswith("_"):
                for place, p in enumerate(inspect.signature(function).parameters.values()):
                    position = place if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.name
                    default = "" if p.default is p.empty else f" = {p.default!r}"
                    yield f"{name}.{member} {position} {p.name}{default}"


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        for param in command.params:
            for flag in (*param.opts, *param.secondary_opts):
                yield f"specrouter {name} {flag} from {param.envvar}"


def keys(value, path):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from keys(item[0] if isinstance(item, list) and item else item, f"{path}.{key}")


def chats(http):
    """Each API's reply, its greedy text, and the events of its stream."""
    said = [{"role": "user", "content": "abc"}]
    apis = {
        "/v1/chat/completions": ("messages", "max_tokens", ("choices", 0, "message", "content")),
        "/v1/messages": ("messages", "max_tokens", ("content", 0, "text")),
        "/v1/responses": ("input", "max_output_tokens", ("output", 0, "content", 0, "text")),
    }
    for path, (prompt, limit, text) in apis.items():
        body = {prompt: said, limit: 8, "temperature": 0}
        reply = http.post(path, json=body).json()
        reply.pop("metrics", None)  # They depend on the plan. A pinned completion has them all.
        yield from keys(reply, path)
        yield f"{path} says {reduce(getitem, text, reply)!a}"
        stream = http.post(path, json=body | {"stream": True}).text
        yield from (f"{path} sends {e}" for e in re.findall(r"(?m)^event: (?!ping)(.*)", stream))
        yield from keys(http.post(path, json={}).json(), f"{path} refusal")
    yield from keys(http.get("/v1/models").json(), "/v1/models")


def served(router):
    body = {"prompt": "abc abc", "max_tokens": 40, "ignore_eos": True, "seed": 0, "logprobs": 0}
    body["speculation"] = {"chain": list(router.pool.models), "lengths": [3]}
    with TestClient(create_app(router), "http://localhost") as http:
        reply = http.post("/v1/completions", json=body).json()
        reply["choices"][0]["logprobs"].pop("top_logprobs")
        yield from keys(reply, "reply")
        for report in ("chain", "profile", "slo", "rollout"):
            yield from keys(http.get(f"/admin/{report}").json(), f"/admin/{report}")
        yield from re.findall(r"(?m)^# TYPE (.*)", http.get("/metrics").text)
        yield from chats(http)
        document = http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for name, schema in document["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in schema["properties"] if name.endswith("Body"))


def answers(router):
    for sampling in SAMPLINGS:
        output = router.generate("abc abc", max_tokens=24, ignore_eos=True, **sampling)
        yield f"{sampling} gives {output.token_ids}"
    for name in ("accepted", "chains", "drafted", "prediction_accepted", "rejections", "report"):
        yield f"Output.metrics.{name} {hasattr(output.metrics, name)}"


def surface(folder):
    write_model(folder / "model")
    with specrouter.SpecRouter(target=folder / "model", instruction_set="portable") as router:
        return [*python(), *command_line(), *served(router), *answers(router)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*dict.fromkeys(surface(Path(scratch))), sep="\n")
