import json

import pytest

from specrouter import SetupError
from specrouter.profiling.prompts import read_prompts

ASKED = ["Où?", 'Say "hi"']


def lines(entries):
    return "\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)


def chat(text):
    return [
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": "No."},
    ]


FILES = {
    "plain.txt": "\n".join(ASKED),
    "strings.json": json.dumps(ASKED, indent=1),
    "prompts.jsonl": lines({"Prompt": text} for text in ASKED),
    "turns.jsonl": lines({"turns": [text, "And?"]} for text in ASKED),
    "openai.jsonl": lines({"messages": chat(text)} for text in ASKED),
    "bare": lines(chat(text) for text in ASKED),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": "No."}]}
            for t in ASKED
        ]
        + [{"conversations": []}, {"conversations": [{"from": "gpt", "value": "No."}]}]
    ),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_gives_the_same_prompts(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(f"\n{FILES[name]}\n\n".replace("\n", "\r\n").encode(encoding))
    found = [sample.messages for sample in read_prompts(tmp_path / name)]
    assert found == [[{"role": "user", "content": text}] for text in ASKED]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"answer": "b"}', "line 2: no prompt here"),
        (b'{"prompt": "a"}\n{"prompt": 7}', "line 2: no prompt here"),
        (b'{"prompt": "a"}\n"caf\xe9"', "line 2: not UTF-8"),
        (b'{"prompt": "a"\n{"prompt": "b"}', "line 1: not valid JSON"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_line(tmp_path, data, message):
    (tmp_path / "prompts.jsonl").write_bytes(data)
    with pytest.raises(SetupError, match=message):
        read_prompts(tmp_path / "prompts.jsonl")
