import csv
import io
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


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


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
    "lines.txt": lines({"prompt": text} for text in ASKED),
    "batch.jsonl": lines({"custom_id": "a", "body": {"messages": chat(t)}} for t in ASKED),
    "responses.jsonl": lines({"body": {"model": "m", "user": "u1", "input": t}} for t in ASKED),
    "anthropic.jsonl": lines({"params": {"messages": chat(text)}} for text in ASKED),
    "gemini.jsonl": lines({"contents": [{"role": "user", "parts": [{"text": t}]}]} for t in ASKED),
    "preferences.jsonl": lines({"chosen": chat(text), "rejected": []} for text in ASKED),
    "alpaca.json": json.dumps(
        [{"instruction": text, "input": "", "output": "No."} for text in ASKED]
    ),
    "ids.jsonl": lines({"conversation": "c7", "turns": 2, "prompt": text} for text in ASKED),
    "mixed.jsonl": lines([{"prompt": None, "text": ASKED[0]}, {"prompt": ASKED[1], "text": None}]),
    "indented.jsonl": "\n".join(json.dumps({"question": text}, indent=2) for text in ASKED),
    "wrapped.json": json.dumps({"version": 1, "data": [{"query": text} for text in ASKED]}),
    "listed.json": json.dumps({"name": "mine", "prompts": ASKED}),
    "viewer.json": json.dumps({"features": [{}], "rows": [{"row": {"text": t}} for t in ASKED]}),
    "columns.json": json.dumps({"id": {"0": 1, "1": 2}, "prompt": dict(enumerate(ASKED))}),
    "commas.csv": table([["id", "Prompt "], *enumerate(ASKED)]),
    "semicolons.csv": "sep=;\n" + table([["id", "User prompt"], *enumerate(ASKED)], ";"),
    "bars.csv": table([["", "question"], *enumerate(ASKED)], "|"),
    "titled.csv": "Prompts,,\nAs of May; by us,,\n,,\n" + table([["n", "text"], *enumerate(ASKED)]),
    "one-column.csv": "Prompts\n\n" + table([["prompt"], *zip(ASKED)]),
    "no-header.csv": table(zip(ASKED)),
    "joined.tsv": "".join(table([["id", "prompt"], [1, text]], "\t") for text in ASKED),
    "spreadsheet.txt": table([["id", "prompt"], *enumerate(ASKED)], "\t"),
    "messages.csv": table([["id", "messages"], *([1, json.dumps(chat(t))] for t in ASKED)]),
    "roles.csv": table(
        [["role", "content"], ["user", ASKED[0]], ["assistant", "No."], ["user", ASKED[1]]]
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
        ('"a"'.encode("utf-32"), "not UTF-8 text; save it as UTF-8"),
        ('"a"'.encode("utf-16-le"), "not UTF-8 text; save it as UTF-8"),
        (b'\xef\xbb\xbf"a"\n\xe9', "line 2: not UTF-8"),
        (b'"a"\n"b"\0', "line 2: a NUL character"),
        (b'"a"\n// b\n"c"', "remove the comment on line 2"),
        (b'[\n"a",\n]', "remove the comma before the ] on line 3"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_line(tmp_path, data, message):
    (tmp_path / "prompts.jsonl").write_bytes(data)
    with pytest.raises(SetupError, match=message):
        read_prompts(tmp_path / "prompts.jsonl")


def test_the_other_byte_order_opens_too(tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeff天\r".encode("utf-16-be"))
    assert read_prompts(tmp_path / "p.txt")[0].messages[0]["content"] == "天"


@pytest.mark.parametrize(
    ("name", "text", "prompts", "warning"),
    [
        ("p.csv", 'id,prompt\r\n1,"A, b?"\r\n2,"Fix:\nhe go"\r\n', ["A, b?", "Fix:\nhe go"], ""),
        ("p.csv", "id;prompt\n1;A, b, c\n2;D, text, f", ["A, b, c", "D, text, f"], ""),
        ("p.csv", "prompt,kind\nA,question\nB,text", ["A", "B"], ""),
        ("p.csv", "prompt\nA, b?\nC; d", ["A, b?", "C; d"], ""),
        ("p.csv", "prompt\nA\nprompt\nB\ntext\nC, input", ["A", "B", "text", "C, input"], ""),
        ("p.csv", "Prompts\nid;Frage\n1;A", ["id;Frage", "1;A"], "names one column"),
        ("p.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000], ""),
        ("p.csv", "Why?\nA, b?\nC", ["Why?", "A, b?", "C"], "no header named prompt"),
        ("p.csv", "id,prompt\n1,\n2,A\n3", ["A"], "skipping 2 in which the user says nothing"),
        ("p.csv", "text,question\nA,B", ["B"], "both question and text, and text is left out"),
        ("p.tsv", 'id\tprompt\n2\tA "b"', ['A "b"'], ""),
        ("p.txt", "May\nid,prompt\n1,A", ["May", "id,prompt", "1,A"], "if line 2 is a table's"),
        ("p.txt", '"Hi", he said\nA, b\nC, d', ['"Hi", he said', "A, b", "C, d"], ""),
        ("p.txt", "Compare text, input, sound\nWhy?", ["Compare text, input, sound", "Why?"], ""),
        ("p.txt", '{"a": 1} as YAML?', ['{"a": 1} as YAML?'], ""),
        ("p", "[INST] Hi [/INST]", ["[INST] Hi [/INST]"], ""),
        ("p.txt", "1\tA\n2\tB", ["1\tA", "2\tB"], "each line is a prompt"),
        ("p.txt", "Fix:\nhe go\n\nWhy?", ["Fix:", "he go", "Why?"], "each line is a prompt"),
        ("p.jsonl", '{"prompt": ""}\n{"prompt": "A"}\n{"prompt": null}', ["A"], "from line 1"),
        ("p.jsonl", '{"instruction": "Say:", "input": "A"}', ["Say:\n\nA"], ""),
        ("p.jsonl", '{"question": "Who?", "context": "A", "system": "B"}', ["B|Who?\n\nA"], ""),
        (
            "p.json",
            '[{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]',
            ["A|B"],
            "",
        ),
        (
            "p.json",
            '[{"role": "cook", "prompt": "A"}, {"role": "vet", "prompt": "B"}]',
            ["A", "B"],
            "",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_gives_its_prompts_and_any_doubt(tmp_path, caplog, name, text, prompts, warning):
    (tmp_path / name).write_bytes(text.encode())
    samples = read_prompts(tmp_path / name)
    assert ["|".join(turn["content"] for turn in s.messages) for s in samples] == prompts
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "id,Frage,Art\n1,Warum?,question\n2,Wie?,text", "has no column of prompts"),
        ("p.csv", "Mai\nid;Frage\n1;Warum?\n2;Wie?", "has no column of prompts"),
        ("p.csv", "id,prompt\n1,A\n2,B, c\n3,D", "line 3: 3 cells under a header of 2"),
        ("p.csv", 'id,prompt\n1,"A\nb"\n2,"C\n3,D', "line 4: its quotes do not pair up"),
        ("p.csv", "prompt,Prompt\nA,B", "line 1: two columns are named prompt"),
        ("p.csv", "id,prompt\n", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.json", '{"train": ["A"], "test": ["B"]}', "several lists, 'train' and 'test'"),
        ("p.json", '[{"from": "Kunde", "value": "A"}]', "no prompts: the role 'kunde' is unknown"),
        ("p.json", "[" * 100_000, "too deep"),
        ("p.txt", '{"prompt": "A"}\n{"prompt": B}', "line 2: not valid JSON"),
        ("p.tsv", 'id\tprompt\n1\t"Hi" in French?', "line 2: its quotes do not pair up"),
        ("p.csv", "```csv\nprompt\nA\n```", "begins with ```"),
        ("p.xlsx", "PK", "xlsx files are not read; save it as CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        read_prompts(tmp_path / name)


def test_a_table_keeps_its_categories(tmp_path):
    (tmp_path / "p.csv").write_text("Category,prompt\nmath,A\n,B")
    assert [sample.category for sample in read_prompts(tmp_path / "p.csv")] == ["math", ""]
