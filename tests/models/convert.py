"""Runs llama.cpp's converter on tiny models: `python convert.py LLAMA_CPP FOLDER...`.

A folder that is named `head` is for the model in `target` beside it.

It knows tokenizers by their hashes, so it is told what ours is. It needs its own `gguf` package,
and so a process of its own.
"""

import runpy
import sys

source, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion import TextModel, get_model_class, load_all_models  # noqa: E402


def use_our_tokenizer(kind):
    kind.get_vocab_base_pre = lambda *_: "gpt-2"
    if kind.__name__ != "DFlashModel":  # It asks its target's class, and adds its mask token.
        kind.set_vocab = TextModel._set_vocab_gpt2
    for child in kind.__subclasses__():
        use_our_tokenizer(child)


load_all_models()
use_our_tokenizer(TextModel)
for folder in folders:
    joining = ["--fuse-qkv", *["--fuse-gate-up-exps"] * folder.endswith(("4_moe", "5_moe"))]
    variants = {"apart": [], "joined": joining}
    if folder.endswith("/head"):
        for_target = ["--target-model-dir", f"{folder}/../target"]
        variants = {"apart": for_target, "Q8_0": [*for_target, "--outtype", "q8_0"]}
    elif folder.endswith("/target"):
        variants = {"apart": ["--no-mtp"], "mtp-apart": ["--mtp"]}
    for name, options in variants.items():
        qwen = get_model_class("Qwen3_5ForCausalLM")
        qwen.no_mtp = qwen.mtp_only = False  # An earlier run may have set these.
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/{name}.gguf", *options]
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
