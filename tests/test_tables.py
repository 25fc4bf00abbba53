import pytest

from acfg.tables import read_rows

PROMPTS = ["Où, donc?", "你好"]
FORMS = {
    "a.txt": "Où, donc?\n\n你好",
    "a.jsonl": '{"prompt": "Où, donc?"}\n\n{"Prompt": "你好"}\n',
    "lines.json": '{"prompt": "Où, donc?"}\n{"prompt": "你好"}\n',
    "a.json": '[{"prompt": "Où, donc?"},\n"你好"]',
    "a.csv": 'id,prompt\n1,"Où, donc?"\n,\n2,你好\n',
    "titled.CSV": "My prompts\n\nID; PROMPT\n1;Où, donc?\n2;你好\n",
    "spaced.csv": 'id, prompt\n1, "Où, donc?"\n2, 你好\n',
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
        ("a.jsonl", b'{"prompt": "a"}\n{"question": "b"}\n', "line 2: no field named 'prompt'"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b"question\na\n", "no header row that names prompt"),
        ("a.csv", b"prompt\na, b\n", "line 2: more cells than columns"),
        ("a.csv", b'prompt\n"never closed\nb\n', "line 2: this is not valid CSV"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_names_its_line_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_rows(tmp_path / name, ["prompt"])
