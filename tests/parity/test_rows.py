"""The same data in every container, as datasets, pandas, pyarrow and spreadsheets save it."""

import csv
import gzip
import json
import os
import subprocess

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from program import PROGRAM, attempt
from templates import random_chats, theirs, trl_template
from tokenizer_kinds import save_tokenizer

PAIRS = [
    {"prompt": f'Line {i},\n"é" 中文; it\'s\t{i}', "completion": f" \\n [{i}] 😀", "label": i != 2}
    for i in range(5)
]


def call(**arguments):
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }


def tool_chat(**arguments):
    properties = {name: {"type": "string"} for name in arguments}
    return {
        "messages": [
            {"role": "user", "content": "Go"},
            call(**arguments),
            {"role": "tool", "content": "7"},
            {"role": "assistant", "content": "7"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}],
    }


ROWS = {
    "pairs": PAIRS,
    "chats": [
        {"messages": chat["messages"]}
        for chat in random_chats(0, 30)
        if "tools" not in chat and len(chat["messages"]) > 1
    ],
    "lists": [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in PAIRS
    ],
    "tools": [tool_chat(city="Oslo"), tool_chat(days=3, exact=True), tool_chat(share=0.5)],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tokenizer("qwen", folder, chat_template=trl_template("qwen3_training"))


def encoded(folder, data, *flags):
    result = attempt("tokenize", "--tokenizer", folder, "--data", data, *flags)
    assert result.returncode == 0, result.stderr
    return [(row["ids"], row.get("scored")) for row in map(json.loads, result.stdout.splitlines())]


def write_sheet(path, rows, encoding, **dialect):
    """As a spreadsheet does, with CRLF and its own words for flags."""

    def cell(value):
        return (
            str(value).upper()
            if isinstance(value, bool)
            else value
            if isinstance(value, str)
            else json.dumps(value)
        )

    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(
            [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
        )


def save_in_every_container(rows, folder):
    (folder / "lines.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "array.json").write_text(json.dumps(rows, indent=2, ensure_ascii=False))
    write_sheet(folder / "sheet.csv", rows, "utf-8-sig")
    write_sheet(folder / "european.csv", rows, "utf-8-sig", delimiter=";")
    write_sheet(folder / "sheet.tsv", rows, "utf-16", delimiter="\t")
    (folder / "packed.csv.gz").write_bytes(gzip.compress((folder / "sheet.csv").read_bytes()))
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "arrow.parquet", row_group_size=2, compression="zstd")
    pyarrow.feather.write_feather(table, folder / "arrow.feather")
    pd.DataFrame(rows).to_csv(folder / "pandas.csv")
    for name, dataset in {
        "datasets": datasets.Dataset.from_list(rows),
        "mixed": datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
    }.items():
        dataset.to_parquet(folder / f"{name}.parquet")
        dataset.to_csv(folder / f"{name}.csv")
        dataset.to_json(folder / f"{name}.jsonl")
        dataset.save_to_disk(folder / name)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("kind", ROWS)
def test_every_container_gives_the_same_ids_and_mask(tmp_path, model, kind):
    folder, tokenizer = model
    expected = []
    for row in ROWS[kind]:
        chat = row
        if kind == "pairs":
            chat = {
                "messages": [
                    {"role": "user", "content": row["prompt"]},
                    {"role": "assistant", "content": row["completion"]},
                ]
            }
        if kind == "lists":
            chat = {"messages": row["prompt"] + row["completion"]}
        result = theirs(tokenizer, None, chat, return_assistant_tokens_mask=True)
        if row.get("label", True) and any(result["assistant_masks"]):
            expected.append((result["input_ids"], result["assistant_masks"]))
    assert len(expected) > 2
    assert [
        path.name
        for path in save_in_every_container(ROWS[kind], tmp_path)
        if encoded(folder, path) != expected
    ] == []


def test_every_container_gives_the_same_text(tmp_path):
    rows = [{"id": i, "body": row["prompt"]} for i, row in enumerate(PAIRS)]
    expected = [(list("".join(row["body"] + "\n" for row in rows).encode()), None)]
    files = save_in_every_container(rows, tmp_path)
    for kind in (pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string()), pa.binary()):
        files.append(tmp_path / f"{kind.id}.feather")
        others = {
            "when": pa.array(range(5), pa.timestamp("s")),
            "score": pa.array([float("nan")] * 5, pa.float32()),
        }
        pyarrow.feather.write_feather(
            pa.table({"body": pa.array([row["body"] for row in rows], kind)} | others), files[-1]
        )
    assert [path.name for path in files if encoded("byte", path, "--columns", "text=body") != expected] == []


def test_a_damaged_table_is_refused_with_its_name(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([{"text": "the tape " * 99}]), tmp_path / "a.parquet", write_page_checksum=True
    )
    whole = (tmp_path / "a.parquet").read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for damaged, cause in [
        (whole[:-9], "as Parquet"),
        (whole.replace(b"tape", b"tope"), "checksum"),
        (pointer, "git lfs pull"),
    ]:
        (tmp_path / "a.parquet").write_bytes(damaged)
        result = attempt("tokenize", "--tokenizer", "byte", "--data", tmp_path / "a.parquet")
        assert result.returncode == 1 and "a.parquet" in result.stderr and cause in result.stderr


def test_without_arrow_the_message_has_the_command_that_installs_it(tmp_path):
    (tmp_path / "libflashtape_arrow.so").write_text("It is found first, and does not load.")
    (tmp_path / "a.parquet").write_text("PAR1")
    command = [PROGRAM, "tokenize", "--tokenizer", "byte", "--data", tmp_path / "a.parquet"]
    result = subprocess.run(
        command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 1 and "pip install --target ~/.local/share/flashtape pyarrow" in result.stderr
