"""The flags of llama.cpp and vLLM. Those that mean what one of ours does are taken, and the other
usual ones get advice."""

from collections.abc import Mapping

from specrouter.errors import SetupError

_THEIR_NAMES = {
    "--target": "-m --model -hf -hfr --hf-repo",
    "--draft": "-md --model-draft -hfd -hfrd --hf-repo-draft --spec-draft-model",
    "--max-model-len": "-c --ctx-size",
    "--threads": "-t",
    "--max-running": "-np --parallel --max-num-seqs",
    "--served-model-name": "-a --alias",
    "--chat-template": "--chat-template-file",
    "--max-loaded": "--models-max",
    "--max-tokens": "-n --predict --n-predict",
    "--temperature": "--temp",
    "--system": "-sys --system-prompt",
    "--seed": "-s",
}
_BY_ITSELF = ("0", "-1")  # With these, llama.cpp chooses a number itself, as we do by default.
_CHOSEN = ("--max-model-len", "--threads", "--max-running", "--max-loaded", "--max-tokens")
_ADVICE = {
    "leave it out: a GPU is used if the model fits, and --backend native keeps to the CPU": (
        "-ngl --n-gpu-layers --gpu-layers -ngld -dev --device -mg --main-gpu -cmoe --cpu-moe "
        "-ncmoe --n-cpu-moe -ot --override-tensor"
    ),
    "leave it out: a model that needs several GPUs is spread over them, and --replicas copies it": (
        "-tp --tensor-parallel-size -pp --pipeline-parallel-size -dp --data-parallel-size "
        "-ts --tensor-split -sm --split-mode"
    ),
    "leave it out: that is always on": (
        "--jinja -fa --flash-attn -cb --cont-batching --metrics --enable-prefix-caching "
        "--enable-chunked-prefill --enable-auto-tool-choice --cache-reuse"
    ),
    "leave it out: that is chosen for you": (
        "-b --batch-size -ub --ubatch-size -tb --threads-batch --max-num-batched-tokens --dtype "
        "--tool-call-parser --reasoning-parser --reasoning-format --mlock --no-mmap --numa "
        "--enforce-eager --block-size --swap-space"
    ),
    "name a drafter with --draft, and its lengths are chosen for you": (
        "--speculative-config --spec-type --draft-max --draft-min --draft-p-min --spec-draft-n-max "
        "--spec-draft-p-min"
    ),
    "use --kv-dtype int8": "-ctk --cache-type-k -ctv --cache-type-v --kv-cache-dtype",
    "use --kv-memory, with a size such as 4GiB": (
        "--gpu-memory-utilization --kv-cache-memory-bytes -cram --cache-ram"
    ),
    "use --no-prefix-cache": "--no-enable-prefix-caching",
    "use --disk-cache": "--slot-save-path",
    "send it with each request, or give `serve` --override-generation-config": (
        "--temp --top-k --top-p --min-p --repeat-penalty --presence-penalty --frequency-penalty"
    ),
    "leave it out: an embedder or a reranker is named as any model is": (
        "--embedding --embeddings --rerank --reranking --pooling --task --runner"
    ),
    "leave it out: a model's own code is never run": "--trust-remote-code",
    "write the file after the repository, as owner/repo:FILE": "-hff --hf-file",
    "write it after the model, as owner/repo@REVISION": "--revision",
}


def in_our_words(arguments: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has the command's own options."""
    ours = {theirs: name for name, known in _THEIR_NAMES.items() for theirs in known.split()}
    advice = {theirs: words for words, known in _ADVICE.items() for theirs in known.split()}
    result, problems, rest = list[str](), list[str](), iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        name = flag if flag in takes_value else ours.get(flag)
        if argument == "--":
            result += [argument, *rest]
        elif name and takes_value.get(name):
            given = value if equals else next(rest, None)
            if not (name != flag and name in _CHOSEN and given in _BY_ITSELF):
                result += [name] if given is None else [name, given]
        elif flag in advice and flag not in takes_value:
            problems.append(f"for {flag}, {advice[flag]}")
        else:
            result.append(argument)
    if problems:
        raise SetupError(f"some flags are another server's: {'; '.join(problems)}")
    return result
