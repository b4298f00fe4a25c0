"""Files, folders and datasets to conversations."""

import csv
import gzip
import io
import json
import shutil
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference import InputError, TrainConfig
from dflash_reference._data import files
from dflash_reference._data.counts import Counts
from dflash_reference._data.rows import Columns
from dflash_reference._data.sources import HELD_OUT, Source, sources_of

from .tiny import write_rows

QUESTION = 'Is 2 × 3, "six"?\nSay; now'  # noqa: RUF001
PAIR = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "6"}]
SHAPES = [
    {"messages": PAIR},
    {"Messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in PAIR]},
    {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in PAIR]},
    {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "6"}]},
    {"question": QUESTION, "answer": "6"},
    {"QUESTION ": QUESTION, "Answer": 6, "id": 1, "messages": None},
    {"prompt": QUESTION, "response": "6", "text": "both, already joined"},
    {"instruction": QUESTION, "input": "", "output": "6"},
]


def read(paths, **options):
    return [row.messages for row in Source(paths, **options).read(need_answers=True)]


def questions(paths, **options):
    return [messages[0]["content"] for messages in read(paths, **options)]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def pair(question):
    return json.dumps({"question": question, "answer": "a"}) + "\n"


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


WRITERS = {
    "plain.jsonl": as_lines,
    "windows.JSONL": lambda rows: "\ufeff\r\n" + as_lines(rows).replace("\n", "\r\n  \r\n"),
    "mac.jsonl": lambda rows: as_lines(rows).replace("\n", "\r").rstrip(),
    "packed.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "lines.json": as_lines,
    "list.json": json.dumps,
    "indented.json": lambda rows: "\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n"),
    "plain.csv": as_csv,
    "excel.csv": lambda rows: "\ufeffsep=;\r\n" + as_csv(rows, delimiter=";") + ";\r\n\r\n",
    "tabs.tsv": lambda rows: "\n" + as_csv(rows, delimiter="\t", lineterminator="\n\n"),
    "table.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_shape_of_row_reads_the_same_in_every_format(tmp_path, name):
    for row in SHAPES:
        assert read(save(tmp_path / name, WRITERS[name]([row, row]))) == [PAIR, PAIR], row


# A BOM that starts a line is where files were joined, and a tab may make a TSV file ambiguous.
@given(
    texts=st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\r\t\ufeff")), min_size=1
    )
)
def test_any_text_survives_every_format(tmp_path_factory, texts):
    rows = [{"question": text, "answer": "a"} for text in texts]
    for name, write in WRITERS.items():
        assert questions(save(tmp_path_factory.getbasetemp() / name, write(rows))) == texts, name


def test_prompt_and_completion_may_be_lists_of_messages(tmp_path):
    row = {"prompt": PAIR[:1], "completion": PAIR[1:]}
    assert read(write_rows(tmp_path / "rows.jsonl", [row])) == [PAIR]


@pytest.mark.parametrize(
    ("row", "contents"),
    [
        ({"instruction": "q", "context": "c", "response": "a"}, ["q\n\nc", "a"]),
        ({"system_prompt": "s", "question": "q", "response": "a"}, ["s", "q", "a"]),
        ({"history": [["1", "2"]], "instruction": "q", "output": "a"}, ["1", "2", "q", "a"]),
        ({"question": "q", "answer": "a", "conversation": "id-7", "tools": "none"}, ["q", "a"]),
    ],
)
@pytest.mark.parametrize("name", ["plain.jsonl", "plain.csv", "table.parquet"])
def test_well_known_layouts_lose_nothing(tmp_path, name, row, contents):
    (messages,) = read(save(tmp_path / name, WRITERS[name]([row])))
    assert [message["content"] for message in messages] == contents


def test_other_spellings_of_calls_results_and_reasoning(tmp_path):
    turns = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "function_call": {"name": "add", "parameters": {"a": 1}}},
        {"role": "ipython", "content": {"sum": 2}},
        {"role": "assistant", "content": [{"thinking": "hm"}, {"text": "2"}], "tool_calls": "[]"},
    ]
    rows = [{"messages": turns}, {"question": "q", "reasoning": "so", "answer": "a"}]
    (_, call, result, answer), (_, reasoned) = read(write_rows(tmp_path / "rows.jsonl", rows))
    assert call["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert result == {"role": "tool", "content": '{"sum": 2}'}
    assert answer == {"role": "assistant", "content": "2", "reasoning_content": "hm"}
    assert reasoned["reasoning"] == "so"


def test_a_column_that_is_not_used_is_named_and_not_read(tmp_path):
    rows = [{"question": "q", "answer": "a", "Image": bytes(files.MAX_ROW_CHARACTERS)}]
    (row,) = Source(save(tmp_path / "a.parquet", as_parquet(rows))).read(need_answers=True)
    assert row.unused_columns == ["image"]


def test_spaces_after_the_separator_are_not_text(tmp_path):
    assert questions(save(tmp_path / "a.csv", 'answer, question\na, "b, c"\n')) == ["b, c"]


def test_a_long_csv_row_can_be_skipped_and_an_open_quote_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    rows = [{"question": text, "answer": "a"} for text in ("1", 'x"\n' * 99, "y," * 999, "2")]
    assert questions(save(tmp_path / "a.csv", as_csv(rows)), skip_malformed=True) == ["1", "2"]
    with pytest.raises(InputError, match="line 2: not valid CSV: a quote is never closed"):
        read(save(tmp_path / "a.csv", 'question,answer\n"' + "q,a\n" * 99), skip_malformed=True)


def test_a_json_list_may_hold_what_python_writes_and_damaged_rows(tmp_path):
    rows = [{"question": text, "answer": "a", "id": 2**70} for text in ("1", "\ud83dA", "é", "2")]
    text = json.dumps([row | {"input": float("nan")} for row in rows], indent=1)
    path = save(tmp_path / "a.json", text.replace("\\u00e9", "é").encode("latin-1"))
    counts = Counts(skip_malformed=True)
    found = Source(path).read(counts, need_answers=True)
    assert [row.prompt[0]["content"] for row in found] == ["1", "2"]
    places = [f"{path}, line 8, row 2", f"{path}, line 14, row 3"]
    assert list(counts.skipped.first.values()) == places


@pytest.mark.parametrize("layout", ["{}.jsonl", "training_data/{}.jsonl", "{}/rows.jsonl"])
def test_a_split_is_known_in_any_letter_case_and_folder(tmp_path, layout):
    for split in ("Train", "Test"):
        save(tmp_path / layout.format(split), pair(split))
    assert questions(tmp_path) == ["Train"]


def test_flags_name_the_columns(tmp_path):
    row = {"Ask": QUESTION, "Reply": "6", "Chat": PAIR, "Body": "words", "prompt": "another"}
    path = write_rows(tmp_path / "rows.jsonl", [row])
    assert read(path, columns=Columns(prompt="ASK", response="reply")) == [PAIR]
    assert read(path, columns=Columns(messages="chat")) == [PAIR]
    (plain,) = Source(path, columns=Columns(text="body")).read(need_answers=True)
    assert plain.text == "words"
    with pytest.raises(InputError, match=r"line 1: no column 'asc'.*'ask'"):
        read(path, columns=Columns(prompt="asc"))


def test_sharegpt_tools_become_openais(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    turns = {"human": "?", "function_call": json.dumps(call), "observation": "2", "gpt": "Two"}
    row = {
        "system": "Be brief",
        "tools": '[{"name": "add"}]',
        "conversations": [{"from": role, "value": text} for role, text in turns.items()],
    }
    (found,) = Source(write_rows(tmp_path / "rows.jsonl", [row])).read(need_answers=True)
    assert [m["role"] for m in found.messages] == "system user assistant tool assistant".split()  # noqa: SIM905
    assert found.messages[2]["tool_calls"] == [{"type": "function", "function": call}]
    assert found.tools == [{"name": "add"}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "a", "answer": "b"', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ('["a", "b"]', "must be a JSON object"),
        ('{"body": "a"}', "found keys"),
        ('{"question": "a"}', "no answer: have the target write one with"),
        ('{"question": "a", "answer": NaN}', "no answer"),
        pytest.param('{"id": ' + "1" * 5000 + "}", "number too long", id="digits"),
        ('{"question": "a", "prompt": "b", "answer": "c"}', "both question and prompt"),
        ('{"question": "a", "Question": "b", "answer": "c"}', "letter case"),
        ('{"question": "a", "answer": {"x": 1}}', "answer must be text"),
        ('{"question": "\\ud800", "answer": "b"}', "surrogate"),
        ('{"question": "é", "answer": "b"}', "not UTF-8"),
        ('{"messages": []}', "at least one message"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "role 'robot'"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no prompt"),
        pytest.param(" " * 3 * files.MAX_ROW_CHARACTERS + " {}", "longer than", id="long"),
    ],
)
def test_a_bad_row_is_named_by_line_and_cause_or_counted(tmp_path, line, cause):
    path = save(tmp_path / "rows.jsonl", f"{pair('1')}\n{line}\n{pair('2')}".encode("latin-1"))
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{cause}.*--skip-malformed"):
        Source(path, skip_malformed=False).check()
    counts = Counts(skip_malformed=True)
    assert len(list(Source(path).read(counts, need_answers=True))) == 2
    assert (counts.read, list(counts.skipped.first.values())) == (3, [f"{path}, line 3"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"\n\n", "no rows"),
        ("a.jsonl", pair("q").encode("utf-16")[:-1], "check --encoding"),
        ("a.jsonl.gz", gzip.compress(pair("q").encode() * 99)[:-12], "cannot read"),
        ("a.json", f"[\n{pair('q')},\n{{}}]", "line 4, row 2: no known column"),
        ("a.json", f"[\n{pair('q')},\n{{oops}}]", "line 4: not valid JSON"),
        ("a.json", f"[\n{pair('q')}", "ends inside the list"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", 'question,answer\n"two\nlines",a\nb,c,d\n', "line 4: the wrong number of cells"),
        ("a.csv", 'question,answer\nq,a\n"open,a\nq,a\n', "line 3: not valid CSV"),
        ("a.csv", "question,Question,answer\n", "line 1: two columns"),
        ("a.txt", "Some words", "read as JSON unless it ends in"),
        ("a.json", '{"question": {"0": "q"}, "answer": {"0": "a"}}', 'orient="records"'),
        ("a.parquet", b"PAR1 torn", "cannot read"),
        ("a.parquet", as_parquet([{"question": "q", "answer": a} for a in ("a", None)]), "row 2"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_place(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read(save(tmp_path / name, content))
    assert name in str(raised.value)


@pytest.mark.parametrize("name", WRITERS)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 1000)
    rows = [{"question": "q" * length, "answer": "a"} for length in [900] * 9 + [5000]]
    assert len(read(save(tmp_path / name, WRITERS[name](rows[:-1])))) == 9
    with pytest.raises(InputError, match="longer than"):
        read(save(tmp_path / name, WRITERS[name](rows)))


@pytest.mark.parametrize("name", ["plain.jsonl", "list.json", "plain.csv", "table.parquet"])
def test_rows_are_not_held(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 10_000)
    rows = [{"question": f"{number} {'q' * 1000}", "answer": "a"} for number in range(5000)]
    source = Source(save(tmp_path / name, WRITERS[name](rows)))
    tracemalloc.start()
    try:
        source.check()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_folders_globs_and_lists_are_read_in_order_of_name(tmp_path, caplog):
    save(tmp_path / "b" / "2.csv", "question,answer\n2,a\n")
    for name in ("a[1].jsonl", "c.jsonl", ".hidden.jsonl", "notes.txt"):
        save(tmp_path / name, pair(name[0]))
    assert questions(tmp_path) == ["a", "2", "c"]
    assert "notes.txt" in caplog.text
    assert questions(tmp_path / "*.jsonl") == ["a", "c"]
    assert questions(tmp_path / "**" / "*.csv") == ["2"]
    assert questions([tmp_path / "c.jsonl", tmp_path / "a[1].jsonl"]) == ["c", "a"]


def test_a_folders_test_split_is_not_trained_on(tmp_path, caplog):
    for name in ("train-0", "train-1", "test"):
        save(tmp_path / f"{name}.jsonl", pair(name))
    assert questions(tmp_path) == ["train-0", "train-1"]
    assert "test.jsonl" in caplog.text
    assert questions(tmp_path, split="test") == questions(tmp_path, usual_splits=HELD_OUT)
    with pytest.raises(InputError, match=r"no split 'other'.*\['test', 'train'\]"):
        read(tmp_path, split="other")


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["train.jsonl", "test.jsonl"], {"data": "*.jsonl", "validation_split": "test"}),
        (["data.jsonl", "test.jsonl"], {"data": ".", "validation_split": "test"}),
        (["train.jsonl", "heldout.jsonl"], {"data": ".", "validation_split": "heldout"}),
        (["a.jsonl", "b.jsonl"], {"data": ".", "validation_data": "b.jsonl"}),
        (["train/unit_test.jsonl", "test/train.jsonl"], {"data": "*", "validation_split": "test"}),
    ],
)
def test_held_out_files_are_never_trained_on(tmp_path, monkeypatch, caplog, names, settings):
    monkeypatch.chdir(tmp_path)
    for name in names:
        save(tmp_path / name, pair(name))
    sources = sources_of(TrainConfig(target="t", out="o", **settings))
    found = [[row.prompt[0]["content"] for row in s.read(need_answers=True)] for s in sources]
    assert found == [names[:1], names[1:]]
    assert names[1] in caplog.text


def test_a_linked_folder_is_read_once(tmp_path):
    save(tmp_path / "v2" / "rows.jsonl", pair("q"))
    (tmp_path / "latest").symlink_to("v2")
    assert questions(tmp_path) == ["q"]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


@pytest.fixture
def hub_copy(tmp_path, monkeypatch, datasets):
    """A folder that also stands for owner/name, for as long as it exists."""
    folder = tmp_path / "name"
    splits = "[{split: train, path: one.parquet}, {split: test, path: two.parquet}]"
    subsets = f"[{{config_name: main, data_files: {splits}, default: true}}, %s]"
    other = "{config_name: other, data_files: two.parquet}"
    save(folder / "README.md", f"---\nconfigs: {subsets % other}\n---\n")
    for name in ("one", "two"):
        save(folder / f"{name}.parquet", as_parquet([{"question": name, "answer": "a"}]))
    load = datasets.load_dataset_builder

    def builder(name, *rest, **options):
        if name == "owner/name" and folder.exists():
            return load(str(folder), *rest, **options)
        return load(name, *rest, **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    return folder


def go_offline(hub_copy):
    """Leave only the caches, under the name that those of a hub dataset have."""
    shutil.rmtree(hub_copy)
    for cache in list(hub_copy.parent.glob("cache/**/name")):
        cache.rename(cache.with_name("owner___name"))


def test_a_dataset_laid_out_as_on_the_hub(hub_copy):
    for name in (hub_copy, "owner/name"):
        assert questions(name) == ["one"]
        assert questions(name, split="test") == questions(name, subset="other") == ["two"]
        with pytest.raises(InputError, match=r"cannot read.*'third' not found"):
            read(name, subset="third")


def test_only_the_wanted_split_is_fetched_and_it_opens_again_offline(hub_copy):
    save(hub_copy / "two.parquet", "fetching this would fail")
    assert questions("owner/name") == ["one"]
    go_offline(hub_copy)
    assert questions("owner/name") == ["one"]


def test_the_cache_of_whole_datasets_is_used_and_left_whole(hub_copy, datasets):
    assert questions("owner/name") == ["one"]
    whole = datasets.load_dataset_builder("owner/name")
    whole.download_and_prepare()
    assert list(whole.as_dataset()) == ["train", "test"]
    go_offline(hub_copy)
    assert questions("owner/name", split="test") == ["two"]


def test_a_saved_dataset(tmp_path, datasets):
    train = datasets.Dataset.from_list([{"messages": PAIR}])
    datasets.DatasetDict(train=train, test=train.select([0, 0])).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == read(tmp_path / "saved" / "train") == [PAIR]
    with pytest.raises(InputError, match="has no splits"):
        read(tmp_path / "saved" / "train", split="test")


def test_a_card_does_not_change_how_files_are_read(tmp_path, datasets):
    save(
        tmp_path / "copy" / "README.md", "---\nconfigs: [{config_name: a, data_files: a.csv}]\n---"
    )
    save(tmp_path / "copy" / "a.csv", "question,answer\n00501,None\n")
    assert questions(tmp_path / "copy") == ["00501"]
