import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference import InputError
from dflash_reference._data import readers
from dflash_reference._data.schedule import Schedule
from dflash_reference._data.tokenize import ChatFormat, Sample, build_samples

from .tiny import CHAT_TEMPLATE, make_tokenizer

PAIR = [{"role": "user", "content": "2 × 3?"}, {"role": "assistant", "content": "6"}]  # noqa: RUF001
QUESTION = PAIR[0]["content"]


def read(tmp_path, content, need_answers=True):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.messages for row in readers.read_conversations(path, need_answers=need_answers)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PAIR},
        {"Messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in PAIR]},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in PAIR]},
        {"question": QUESTION, "answer": "6"},
        {"QUESTION ": QUESTION, "Answer": 6, "id": 1, "messages": None},
        {"prompt": QUESTION, "completion": "6"},
        {"instruction": QUESTION, "input": "", "output": "6"},
    ],
)
@pytest.mark.parametrize("layout", ["{0}\n{0}", "\ufeff{0}\r\n\r\n  \r\n{0}\r\n", "{0}\r{0}\r"])
def test_rows_as_people_save_them(tmp_path, row, layout):
    assert read(tmp_path, layout.format(json.dumps(row, ensure_ascii=False))) == [PAIR, PAIR]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "a", "answer": "b"', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ('["a", "b"]', "must be a JSON object"),
        ('{"text": "a"}', "found keys"),
        ('{"question": "a"}', "no answer"),
        ('{"question": "a", "answer": NaN}', "no answer"),
        pytest.param('{"id": ' + "1" * 5000 + "}", "number too long", id="digits"),
        ('{"question": "a", "prompt": "b", "answer": "c"}', "both question and prompt"),
        ('{"question": "a", "Question": "b", "answer": "c"}', "letter case"),
        ('{"question": "a", "answer": {"x": 1}}', "answer must be text"),
        ('{"question": "\\ud800", "answer": "b"}', "surrogate"),
        ('{"messages": []}', "at least one message"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "role 'robot'"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no prompt"),
        pytest.param(" " * readers.MAX_ROW_CHARACTERS + " {}", "longer than", id="long"),
    ],
)
def test_a_bad_row_is_named_by_line_and_cause(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{cause}"):
        read(tmp_path, json.dumps({"messages": PAIR}) + "\n\n" + line)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n\n", "no rows"), ("{}".encode("utf-16"), "UTF-8")]
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def tokenize(turns, template=CHAT_TEMPLATE, max_length=100):
    """Return each sample's text and the supervised part of it."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]
    chat = ChatFormat(make_tokenizer(template))
    samples = build_samples([readers.Conversation(messages, "row")], chat, max_length)
    decode = chat.tokenizer.decode
    return [(decode(s.ids.tolist()), decode(s.ids[s.supervised].tolist())) for s in samples]


def test_only_the_assistants_tokens_are_supervised():
    ((text, supervised),) = tokenize(["s be", "u hi", "a yo", "u and", "a bye", "u ok"])
    assert text.startswith("<start>s\nbe<end>\n<start>u\nhi<end>\n<start>a\nyo<end>\n<start>u")
    assert supervised == "yo<end>bye<end>"


def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each():
    hide_old = "{{ m.content if loop.last or m.role == 'user' else '...' }}"
    first, second = tokenize(
        ["u hi", "a yo", "u and", "a bye"], CHAT_TEMPLATE.replace("{{ m.content }}", hide_old)
    )
    assert (first[1], second[1]) == ("yo<end>", "bye<end>")
    assert "..." in second[0]


def test_the_answer_follows_the_prompt_that_serving_builds():
    template = CHAT_TEMPLATE.replace("<start>a\n{% endif", "<start>a\nthink:{% endif")
    assert tokenize(["u hi", "a yo"], template) == [
        ("<start>u\nhi<end>\n<start>a\nthink:yo<end>", "yo<end>")
    ]


def test_a_target_without_a_template_gets_plain_lines(caplog):
    assert tokenize(["u hi", "a yo"], None) == [("hi\nyo<end>", "yo<end>")]
    assert "no chat template" in caplog.text


def test_cuts_are_reported_and_data_without_answers_is_refused(caplog):
    assert tokenize(["u hi", "a abcdef"], max_length=13)[0][1] == "abc"
    assert "1 samples were cut" in caplog.text
    with pytest.raises(InputError, match="nothing to learn from"):
        tokenize(["u hi", "a abcdef"], max_length=11)


@given(count=st.integers(1, 9), batch=st.integers(1, 5), seed=st.integers(0, 2**70))
def test_each_epoch_visits_each_sample_once(count, batch, seed):
    schedule = Schedule(count, 3 * count, batch, seed)
    visits = [
        schedule.sample_at(at) for step in range(schedule.steps) for at in schedule.positions(step)
    ]
    assert np.sort(np.reshape(visits, (3, count))).tolist() == [list(range(count))] * 3


def test_anchors_are_fresh_sorted_and_followed_by_a_supervised_token():
    sample = Sample(np.zeros(60, np.int32), np.arange(60) % 20 >= 10)
    allowed = [position for position in range(59) if 10 <= position % 20 < 19]
    schedule = Schedule(1, 9, 1, seed=0)
    first, second = (schedule.anchors_at(position, sample, 8).tolist() for position in (0, 1))
    assert first != second
    assert first == sorted(set(first) & set(allowed))
    assert len(first) == 8
    assert schedule.anchors_at(0, sample, 100).tolist() == allowed
