import csv
import json
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.util.reading import TABLE_ENDINGS, read_rows
from acfg.util.rows import checked_prompts, pairs_in, parse_cell, texts_in

PROMPTS = ["Où, donc?", "你好"]
FORMS = {
    "a.txt": "Où, donc?\n\n你好",
    "a.jsonl": '{"prompt": "Où, donc?"}\n\n{"Prompt": "你好"}\n',
    "lines.json": '{"prompt": "Où, donc?"}\n{"prompt": "你好"}\n',
    "a.json": '[{"prompt": "Où, donc?"},\n"你好"]',
    "a.csv": 'id,prompt\n1,"Où, donc?"\n,\n2,你好\n',
    "titled.CSV": "My prompts\n\nID; PROMPT\n1;Où, donc?\n2;你好\n",
    "spaced.csv": 'id, prompt\n1, "Où, donc?"\n2, 你好\n',
    "one-column.csv": "prompt\nOù, donc?\n你好\n",
    "titled-alike.csv": 'Prompt\nid,prompt\n1,"Où, donc?"\n2,你好\n',
    "joined.csv": "id;prompt\n1;Où, donc?\nid;prompt\n2;你好\n",
    "columns.json": '{"id":{"0":1,"1":2},"prompt":{"0":"Où, donc?","1":"你好"}}',
    "table.txt": "id\tprompt\n1\tOù, donc?\n2\t你好\n",
    "array.jsonl": '[{"prompt": "Où, donc?"}, {"prompt": "你好"}]',
    "array.txt": '[\n{"prompt": "Où, donc?"},\n{"prompt": "你好"}\n]',
    "a.tsv": "prompt\nOù, donc?\n你好\n",
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_people_save_them(tmp_path, name, encoding, line_end):
    (tmp_path / name).write_bytes(FORMS[name].replace("\n", line_end).encode(encoding))
    assert [row.fields["prompt"] for row in read_rows(tmp_path / name, ["prompt"])] == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.txt", b"\n", "no rows"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "line 2: this is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"query": "b"}\n', "line 2: no field named 'prompt'"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"[" * 66 + b"]" * 66, "line 1: this JSON is nested too deeply"),
        ("a.txt", b"a\n" + b"b" * (2**24 + 1), "line 2 is longer than"),
        ("a.txt", b"\r" * 2_000_001, "more than 2,000,000 lines"),
        ("a.csv", b"query\na\n", "no header row that names prompt"),
        ("a.csv", b"id,prompt\n1,a, b\n", "line 2: more cells than columns"),
        ("a.tsv", b'id\tprompt\n1\t"cut\nshort', "line 2: this is not valid CSV"),
        ("a.json", b'{"id": [1], "prompt": ["a", "b"]}', "the columns have different rows"),
        ("a.xlsx", b"PK\3\4\0\0", "does not read .xlsx files"),
        ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
        ("a.csv", b'prompt\n"never closed\nb\n', "line 2: this is not valid CSV"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_a_bad_file_names_its_line_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_rows(tmp_path / name, ["prompt"])


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")).filter(str.strip), min_size=1
    ),
    st.sampled_from([",", ";", "\t", None]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_whatever_is_written_is_read_back(tmp_path_factory, prompts, delimiter, encoding):
    path = tmp_path_factory.getbasetemp() / ("written.csv" if delimiter else "written.jsonl")
    rows = [{"id": str(i), "prompt": prompt} for i, prompt in enumerate(prompts)]
    with path.open("w", encoding=encoding, newline="") as file:
        if delimiter:
            csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    assert [row.fields for row in read_rows(path, ["prompt"])] == rows


@given(
    st.lists(st.sampled_from([b"prompt", b'"', b",", b"\n", b"{", b"}", b"[", b"]", b":"]) | st.binary(max_size=2)),
    st.sampled_from([".txt", *TABLE_ENDINGS]),
)
def test_any_bytes_give_rows_or_a_message_that_names_the_file(tmp_path_factory, pieces, ending):
    (path := tmp_path_factory.getbasetemp() / f"any{ending}").write_bytes(b"".join(pieces))
    try:
        assert all("prompt" in row.fields for row in read_rows(path, ["prompt"]))
    except ValueError as error:
        assert str(path) in str(error)


def test_a_huge_text_is_refused_before_it_is_tokenized(tiny, monkeypatch):
    monkeypatch.setattr(tiny.tokenizer, "encode", None)
    huge = "a" * 1_000_001
    for prompt in (huge, [{"role": "user", "content": huge}]):
        with pytest.raises(ValueError, match="1,000,001 characters"):
            acfg.generate(tiny, [prompt])
    with pytest.raises(ValueError, match="1,000,001 characters"):
        acfg.loglikelihood(tiny, [("a", huge)])


CHAT = [{"role": "user", "content": "It's me"}, {"role": "assistant", "content": "So"}]


def prompts_of(path):
    return checked_prompts(read_rows(path, ["prompt"]))


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.tsv", 'id\tprompt\n1\t"Go on\n2\ttwo\n3\tthree"\n', ['"Go on', "two", 'three"']),
        ("a.tsv", 'prompt\n"Go on\n"Hi," I said\n', ['"Go on', '"Hi," I said']),
        ("a.tsv", 'id\tprompt\n1\t"two\nlines"\n', ["two\nlines"]),
        ("a.tsv", 'prompt\n"two\nlines"\nb\n', ["two\nlines", "b"]),
        ("a.json", '{"prompt": [1, 2], "tags": ["a"]}', [[1, 2]]),
        ("a.csv", 'prompt\nDear friend,\nHello, world\n"a, ""b"""\n', ["Dear friend,", "Hello, world", 'a, "b"']),
        ("a.csv", 'prompt\n"a, b",\n', ["a, b"]),
        ("a.csv", "id,prompt\n1,a,\n2,b,\n", ["a", "b"]),
        ("a.csv", "prompt\nprompt, polite and short\nb\n", ["prompt, polite and short", "b"]),
        ("a.csv", "Prompt\nid,prompt\n1,b\n", ["b"]),
        ("a.csv", "Prompt\nid,question\n1,b\n", ["Question: b\nAnswer:"]),
        ("a.csv", 'id,prompt\n1,"[1, 2]"\n', ["[1, 2]"]),
        ("a.csv", "id,prompt\n1,\n2,\n", ["", ""]),
        ("a.jsonl", json.dumps({"Messages": CHAT}), [CHAT]),
        ("a.json", json.dumps({"messages": CHAT}), [CHAT]),
        ("a.txt", json.dumps(CHAT), [CHAT]),
        ("a.txt", "15,44,79,50\n1,2,3,6\n", ["15,44,79,50", "1,2,3,6"]),
        ("a.txt", "prompt\nid,question\n1,Why?\n", ["id,question", "1,Why?"]),
        ("a.txt", "[MASK] is big, I say\nWell, yes\n", ["[MASK] is big, I say", "Well, yes"]),
    ],
)
def test_an_unusual_file_with_one_reading(tmp_path, caplog, name, content, prompts):
    (tmp_path / name).write_text(content)
    assert prompts_of(tmp_path / name) == prompts and not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tsv", 'id\tprompt\n1\t"a\nb\nc\td"\n', "lines 2 to 4 may be one row"),
        ("a.tsv", 'id\tprompt\n1\t"Go on\n2\tprint ""\n3\tthree"\n', "lines 2 to 4 may be one row"),
        ("a.tsv", 'prompt\tnote\n"Go on\ntwo\tx\nthree"\n', "lines 2 to 4 may be one row"),
        ("a.xml", "<a>\n<b>\n", "does not read .xml files"),
        ("a.txt", "Hi, prompt\nb\n", "line 2: no field named 'prompt'"),
        ("a.csv", "id,prompt\n1,Dear friend,\n2,b\n", "line 2 ends with ','"),
        ("a.csv", "id,prompt\n1,a\n2, \n", "line 3: the prompt is empty"),
        ("a.txt", "Prompt\nid,prompt\n1,Why?\n", "looks like a table"),
        ("a.txt", "id,query\n1,Why?\n", "looks like a table"),
        ("a.txt", "| prompt |\n|---|\n", "looks like a table"),
        ("a.txt", '{"prompt": "a",\n', "looks like a table"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        prompts_of(tmp_path / name)


@given(st.lists(st.text('a ,"\t\n').filter(lambda text: text.strip(" ,\t\n")), min_size=1))
def test_one_column_is_read_back_as_pandas_writes_it(tmp_path_factory, prompts):
    for name, separator in (("column.tsv", "\t"), ("column.csv", ",")):
        path = tmp_path_factory.getbasetemp() / name
        pd.DataFrame({"prompt": prompts}).to_csv(path, sep=separator, index=False)
        assert prompts_of(path) == prompts


def test_conversations_and_empty_cells_as_pandas_saves_them(tmp_path):
    frame = pd.DataFrame({"prompt": ["a", None], "messages": [None, CHAT], "x": [np.nan, 1.5]}, index=[7, 3])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "from-arrays.csv")
    for name in ("a.parquet", "a.csv", "from-arrays.csv"):
        assert prompts_of(tmp_path / name) == ["a", CHAT]
    assert read_rows(tmp_path / "a.parquet", ["prompt"])[0].fields == {"prompt": "a", "messages": None, "x": None}


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r"needs pyarrow.*acfg\[parquet\]"):
        read_rows(tmp_path / "a.parquet", ["prompt"])


@given(st.lists(st.text(), min_size=1, max_size=5))
def test_a_list_is_read_back_however_it_was_printed(texts):
    array = np.array(texts, dtype=object)
    assert parse_cell(json.dumps(texts)) == parse_cell(str(texts)) == parse_cell(str(array)) == texts
    assert parse_cell(str({"text": array, "labels": np.array([1, 0], "int32")})) == {"text": texts, "labels": [1, 0]}


@pytest.mark.parametrize(
    "form",
    [
        dict,
        pd.DataFrame,
        pa.table,
        datasets.Dataset.from_dict,
        lambda columns: pd.DataFrame(columns).to_dict(),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
    ],
)
def test_a_table_in_memory_gives_its_rows(tiny, form):
    table = form({"id": [1, 2], "Prompt": PROMPTS, "context": ["a", "b"], "answer": ["c", "d"], "text": ["e", "f"]})
    assert acfg.generate(tiny, table, length=2) == acfg.generate(tiny, PROMPTS, length=2)
    assert pairs_in(table)[0] == list(zip(PROMPTS, "cd", strict=True)) and texts_in(table) == ["e", "f"]
    assert pairs_in(form({"context": ["a", "b"], "answer": ["c", "d"]}))[0] == [("a", "c"), ("b", "d")]


def test_a_series_is_a_column_or_one_row(tiny):
    frame, expected = pd.DataFrame({"id": ["x", "y"], "prompt": PROMPTS}), acfg.generate(tiny, PROMPTS, length=2)
    assert acfg.generate(tiny, frame["prompt"], length=2) == expected
    assert acfg.generate(tiny, frame.iloc[1], length=2) == expected[1:]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pd.DataFrame({"query": ["a"]}), "row 1: no field named 'prompt' among query"),
        (pd.DataFrame({"prompt": ["a", pd.NA]}), "row 2: the prompt is missing"),
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "two columns have the same name"),
        ({"prompt": "abc"}, "a dict must hold columns"),
    ],
)
def test_an_unclear_table_in_memory_is_refused(tiny, table, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.generate(tiny, table)


def test_a_tables_unused_columns_are_pointed_out(tiny, caplog):
    acfg.generate(tiny, {"prompt": ["Hi"], "system": ["Be brief"]}, length=1)
    assert "not shown to the model: system" in caplog.text
