"""Files as spreadsheets, pandas, shells and benchmarks write them."""

import gzip
import json

import numpy
import pyarrow
import pyarrow.parquet
import pytest

from dflash_reference import InputError
from dflash_reference._data import files
from dflash_reference._data.counts import Counts
from dflash_reference._data.rows import Columns
from dflash_reference._data.sources import Source
from dflash_reference._regenerate.rewrite import Rewrite

from .test_reading import PAIR, WRITERS, as_csv, as_lines, as_parquet, pair, questions, read, save

ROWS = [{"question": "Café?", "answer": "5 €"}, {"question": "2", "answer": "a"}]


def texts(path, **options):
    return [[message["content"] for message in row] for row in read(path, **options)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-8-sig"])
@pytest.mark.parametrize("name", ["plain.jsonl", "list.json", "plain.csv", "tabs.tsv"])
def test_unicode_that_shows_its_form_is_read_whatever_the_flag(tmp_path, name, encoding):
    content = WRITERS[name](ROWS).encode(encoding)
    assert questions(save(tmp_path / name, content), encoding="cp1252") == ["Café?", "2"]
    assert questions(save(tmp_path / f"{name}.gz", gzip.compress(content))) == ["Café?", "2"]


@pytest.mark.parametrize("name", ["plain.jsonl", "plain.csv", "tabs.tsv"])
def test_a_code_page_is_asked_for_and_never_guessed(tmp_path, name):
    path = save(tmp_path / name, WRITERS[name](ROWS).encode("cp1252"))
    with pytest.raises(InputError, match=r"line \d: .*--encoding cp1252"):
        read(path)
    assert texts(path, encoding="cp1252") == [["Café?", "5 €"], ["2", "a"]]
    with pytest.raises(InputError, match="--encoding ansi1 is unknown"):
        read(path, encoding="ansi1")


@pytest.mark.parametrize(
    "rows",
    [
        [["1", '"It was the best'], ["2", "b"], ["3", 'About 12"'], ["4", "d"]],
        [['"Hamlet" is by?', "Him"], ['"Quoted"', 'say ""']],
        [["1", '"never closed'], ["2", "b"]],
    ],
)
def test_a_tsv_file_without_quoting_keeps_its_rows_and_quotes(tmp_path, caplog, rows):
    path = save(tmp_path / "a.tsv", "\n".join(map("\t".join, [["prompt", "response"], *rows])))
    assert texts(path) == rows
    assert "line 2: a quote encloses no cell" in caplog.text


@pytest.mark.parametrize(
    "text", ["def f():\n\treturn 1", "a\tb", '"a" b', "one\n\ntwo", "a\nb\tc\nd"]
)
def test_a_tsv_file_with_quoting_keeps_its_cells(tmp_path, text):
    for row in ([text, "a"], ["q", text]):
        content = as_csv([dict(zip(["prompt", "response"], row, strict=True))], delimiter="\t")
        assert texts(save(tmp_path / "a.tsv", content)) == [row]


def test_quotes_that_may_have_joined_rows_are_named(tmp_path, caplog):
    content = 'prompt\tresponse\n1\t"two\nlines"\n2\t"open\n3\tc\nbroken\n4\t12"\n'
    assert questions(save(tmp_path / "a.tsv", content)) == ["1", "2"]
    assert "line 4: quotes make one row" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "question,answer\n1,a\nquestion,answer\n2,a\n"),
        ("a.csv", '\ufeff"question","answer"\n1,a\n\ufeff"Answer","id","Question"\na,7,2\n'),
        ("a.csv", "sep=;\nquestion;answer\n1;a\n\ufeffsep=;\nquestion;answer\n2;a\n"),
        ("a.jsonl", f"\ufeff{pair('1')}\ufeff\n\ufeff{pair('2')}"),
        ("a.json", "".join("\ufeff" + json.dumps(json.loads(pair(q)), indent=1) for q in "12")),
    ],
)
def test_joined_files(tmp_path, name, content):
    assert questions(save(tmp_path / name, content)) == ["1", "2"]


@pytest.mark.parametrize(
    "title", ["Support export;;\n;;\n", "Export, March\n", 'By;Anna;"x\ny"\nSystem;Desk\n', "# a\n"]
)
def test_lines_above_the_header_are_named_once(tmp_path, caplog, title):
    source = Source(save(tmp_path / "a.csv", title + "id;question;answer\n1;q;a\n"))
    source.check()
    (row,) = source.read(need_answers=True)
    header = title.count("\n") + 1
    assert row.source.endswith(f"line {header + 1}")
    assert caplog.text.count(f"is line {header}.") == 1


def test_a_table_without_known_columns_lists_its_own(tmp_path):
    path = save(tmp_path / "a.csv", "Export\nask,reply\nname a type,text\nq,a\n")
    with pytest.raises(InputError, match=r"line 3: no known column.*\['ask', 'reply'\]"):
        read(path)
    assert len(read(path, columns=Columns(prompt="ask", response="reply"))) == 2


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: {"data": rows},
        lambda rows: {"tags": [{"a": 1}], "n": 2, "examples": rows, "next": None},
        lambda rows: {"meta": {}, "result": {"items": rows, "more": False}},
        lambda rows: {"conversations": rows},
    ],
)
def test_rows_inside_an_object_are_streamed(tmp_path, monkeypatch, caplog, wrap, indent):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 1000)
    for count in (1, 50):
        content = json.dumps(wrap([{"messages": PAIR}] * count), indent=indent)
        assert read(save(tmp_path / "a.json", content)) == [PAIR] * count
    assert "the list under" in caplog.text


def test_a_wrappers_first_row_may_be_malformed(tmp_path):
    path = save(tmp_path / "a.json", json.dumps({"data": [{"answer": "a"}, *ROWS]}))
    assert questions(path, skip_malformed=True) == ["Café?", "2"]


def test_a_row_is_not_taken_for_a_wrapper_and_two_lists_are_not_mixed(tmp_path):
    row = {"passages": [{"text": "p"}], "question": "q", "answer": "a"}
    assert questions(save(tmp_path / "a.json", json.dumps(row, indent=1))) == ["q"]
    with pytest.raises(InputError, match="both train and test hold rows"):
        read(save(tmp_path / "a.json", json.dumps({"train": ROWS, "test": ROWS})))


@pytest.mark.parametrize("write", [repr, lambda chat: str(numpy.array(chat)), json.dumps])
def test_lists_as_pandas_writes_them(tmp_path, write):
    chat = [PAIR[0], {"role": "assistant", "content": "It's {'a'} {'b'}, nan or array(1)"}]
    for row in (
        {"messages": write(chat)},
        {"prompt": write(chat[:1]), "completion": write(chat[1:])},
    ):
        assert read(save(tmp_path / "a.csv", as_csv([{"": 0, **row}]))) == [chat]


def test_arrays_inside_a_cell_are_read_and_code_is_not_run(tmp_path):
    parts = numpy.array([{"type": "text", "text": text} for text in "ab"])
    chat = [{"role": "user", "content": parts, "name": float("nan")}, PAIR[1]]
    assert questions(save(tmp_path / "a.csv", as_csv([{"messages": repr(chat)}]))) == ["ab"]
    with pytest.raises(InputError, match="line 2: messages must be a list"):
        read(save(tmp_path / "a.csv", "messages\n[dict(role='user')]\n"))


def test_empty_and_missing_prompts_are_counted_and_named(tmp_path):
    rows = [
        ROWS[0],
        *({"prompt": text, "response": "a"} for text in ("", " ", None)),
        {"response": "a"},
        {"messages": [{"role": "system", "content": "s"}, PAIR[1]]},
    ]
    path, counts = save(tmp_path / "a.jsonl", as_lines(rows)), Counts(skip_malformed=True)
    assert len(list(Source(path).read(counts, need_answers=True))) == 4
    empty = "a prompt is empty, and its answer is learned all the same"
    assert counts.reasons() == [
        f"3 changed: {empty} (first: {path}, line 2)",
        f"2 skipped: no prompt (first: {path}, line 4)",
    ]


@pytest.mark.parametrize("name", ["plain.jsonl", "plain.csv", "table.parquet"])
@pytest.mark.parametrize("columns", [Columns(), Columns(prompt="turns"), Columns(messages="turns")])
@pytest.mark.parametrize(
    "turns", [["Write.", "Shorter."], [{"content": "Write."}, {"content": "Shorter."}]]
)
def test_each_of_a_benchmarks_turns_is_answered(tmp_path, name, columns, turns):
    path = save(tmp_path / name, WRITERS[name]([{"id": 1, "category": "writing", "turns": turns}]))
    (row,) = Source(path, columns=columns).read(need_answers=False)
    assert (row.category, row.prompt) == ("writing", [{"role": "user", "content": "Write."}])
    rewrite = Rewrite(1, "", row)
    while not rewrite.is_done:
        seen = len(rewrite.conversation.prompt)
        rewrite.answer({"role": "assistant", "content": f"saw {seen}"}, 1, False)
    written = [message["content"] for message in rewrite.conversation.messages]
    assert written == ["Write.", "saw 1", "Shorter.", "saw 3"]
    with pytest.raises(InputError, match=r"no answer.*regenerate"):
        read(path, columns=columns)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
        {"role": "user", "content": [{"type": "image", "text": ""}, {"text": "?"}]},
        {"role": "user", "content": [{"audio": "a.wav"}]},
        {"role": "user", "content": "?", "images": ["a.png"]},
        {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
    ],
)
def test_images_and_the_like_are_refused_by_name(tmp_path, message):
    path = save(tmp_path / "a.jsonl", as_lines([{"messages": [message, PAIR[1]]}]))
    with pytest.raises(InputError, match=r"line 1: images, audio.* are not supported"):
        read(path)


def tool(*names):
    properties = {name: {"type": "string", "description": name} for name in names}
    parameters = {"type": "object", "properties": properties, "required": list(names)}
    function = {"name": "f", "description": "Does it", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [[tool("unit", "city")], [tool("type", "city", "unit")]]


def tools_as_printed(path):
    return json.dumps([row.tools for row in Source(path).read(need_answers=True)])


@pytest.mark.parametrize("sort_keys", [False, True])
def test_tools_stored_as_structs_get_their_order_back_with_a_warning(tmp_path, caplog, sort_keys):
    stored = json.loads(json.dumps(TOOLS, sort_keys=sort_keys))
    path = save(tmp_path / "a.parquet", as_parquet([ROWS[0] | {"tools": each} for each in stored]))
    assert tools_as_printed(path) == json.dumps(TOOLS)
    assert "stores tools as Arrow structs" in caplog.text


def test_arrows_json_and_maps_keep_their_order(tmp_path, caplog):
    import datasets

    features = {
        "messages": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})
    }
    table = datasets.Dataset.from_dict(
        {"messages": [[PAIR[0], PAIR[0] | {"role": "assistant"}]] * 2, "tools": TOOLS},
        datasets.Features(features | {"tools": datasets.List(datasets.Json())}),
    )
    table.to_parquet(tmp_path / "a.parquet")
    assert tools_as_printed(tmp_path / "a.parquet") == json.dumps(TOOLS)
    assert questions(tmp_path / "a.parquet") == [PAIR[0]["content"]] * 2
    assert "Arrow structs" not in caplog.text
    kind = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))
    chat = pyarrow.array([[list(message.items()) for message in PAIR]], kind)
    pyarrow.parquet.write_table(pyarrow.table({"messages": chat}), tmp_path / "b.parquet")
    assert read(tmp_path / "b.parquet") == [PAIR]
