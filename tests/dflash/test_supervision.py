"""Which tokens are learned, and what is said about the rest."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference import InputError, train
from dflash_reference._commands.cli import run
from dflash_reference._data.chat import ChatFormat
from dflash_reference._data.counts import Counts
from dflash_reference._data.rows import Columns, parse_row
from dflash_reference._data.tokenize import tokenize
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target

from .runs import after_each_call
from .tiny import CHAT_TEMPLATE, make_tokenizer, write_rows

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
CONTENT, HEADER = "{{ m.content }}", "<start>a\n{% endif"
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE.replace(
    CONTENT, CONTENT + "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
)
WITH_MARKERS = CHAT_TEMPLATE.replace(CONTENT, "{% generation %}" + CONTENT + "{% endgeneration %}")
# Past turns lose their reasoning, and the prompt opens the new one, or closes it at once.
THINKING = CHAT_TEMPLATE.replace(CONTENT, "{{ m.content.split('</think>')[-1].lstrip() }}").replace(
    HEADER, "<start>a\n<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}{% endif"
)


def conversation(turns, **row):
    messages = [
        turn if isinstance(turn, dict) else {"role": ROLES[turn[0]], "content": turn[2:]}
        for turn in turns
    ]
    return parse_row({"messages": messages, **row}, "row", Columns(), need_answers=True)


def marked(row, template=CHAT_TEMPLATE, thinking=None, max_length=500, counts=None):
    """Each sample's text, and the supervised part of it."""
    chat = ChatFormat(make_tokenizer(template), thinking)
    samples = [each for _, each in tokenize([row], chat, max_length, counts or Counts())]
    decode = chat.tokenizer.decode
    return [(decode(s.ids.tolist()), decode(s.ids[s.supervised].tolist())) for s in samples]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, WITH_MARKERS])
def test_only_the_assistants_tokens_are_supervised(template):
    ((text, supervised),) = marked(
        conversation(["s be", "u hi", "a yo", "u and", "a bye", "u ok"]), template
    )
    assert text.startswith("<start>s\nbe<end>\n<start>u\nhi<end>\n<start>a\nyo<end>\n<start>u")
    assert supervised == "yo<end>bye<end>"


def test_tool_calls_are_learned_and_tool_results_are_not():
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": '{"a": 1}'}]}
    row = conversation(["u hi", call, "t RESULT", "a two"], tools=[{"name": "LISTED"}])
    ((text, supervised),) = marked(row, WITH_TOOLS)
    assert supervised == '{"name": "add", "arguments": {"a": 1}}<end>two<end>'
    assert "RESULT" in text
    assert "LISTED" in text
    marked(row, counts=(counts := Counts()))
    assert "does not write tool calls" in str(counts.reasons())


@pytest.mark.parametrize(
    "answer",
    ["a <think>\nhm\n</think>\n\nyo", {"role": "assistant", "content": "yo", "reasoning": "hm"}],
)
def test_thinking_on_and_off(answer):
    row, counts = conversation(["u hi", answer, "u and", answer]), Counts()
    first, second = marked(row, THINKING, thinking=True)
    assert first[1] == second[1] == "hm\n</think>\n\nyo<end>"
    assert second[0].count("hm") == 1
    first, second = marked(row, THINKING, thinking=False, counts=counts)
    assert first[1] == second[1] == "yo<end>"
    assert second[0].endswith("<think>\n</think>\n\nyo<end>")
    assert "reasoning is left out" in counts.reasons()[0]


def test_reasoning_that_was_cut_off_is_not_closed():
    assert marked(conversation(["u hi", "a <think>\nhm, so"]), THINKING) == [
        ("<start>u\nhi<end>\n<start>a\n<think>\nhm, so", "hm, so")
    ]


@given(
    turns=st.lists(st.tuples(st.sampled_from("uat"), st.text("ab \n", max_size=4)), max_size=6),
    template=st.sampled_from(
        [CHAT_TEMPLATE, THINKING, CHAT_TEMPLATE.replace(HEADER, "<start>a\nso:{% endif")]
    ),
    thinking=st.sampled_from([None, True, False]),
)
def test_each_answer_follows_the_prompt_that_serving_builds(turns, template, thinking):
    row = conversation(["u hi", *(f"{role} x{text}y" for role, text in turns), "a bye"])
    tokenizer, switch = make_tokenizer(template), {"enable_thinking": thinking}
    served = [
        tokenizer.apply_chat_template(row.messages[:at], add_generation_prompt=True, **switch)
        for at, message in enumerate(row.messages)
        if message["role"] == "assistant"
    ]
    trained = [
        sample.ids[:at].tolist()
        for _, sample in tokenize([row], ChatFormat(tokenizer, thinking), 500, Counts())
        for at in range(1, len(sample))
        if sample.supervised[at] and not sample.supervised[at - 1]
    ]
    assert trained == [prompt["input_ids"] for prompt in served]


def test_a_templates_own_default_of_no_thinking_drops_reasoning_too():
    template, counts = THINKING.replace("is false", "is not true"), Counts()
    row = conversation(["u hi", "a <think>hm</think>yo"])
    assert marked(row, template, counts=counts)[0][1] == "yo<end>"
    assert "reasoning is left out" in counts.reasons()[0]


def test_a_tag_that_is_talked_about_is_text():
    row = conversation(["u hi", "a Cut at `</think>` first"])
    assert marked(row, thinking=False)[0][1] == "Cut at `</think>` first<end>"


def test_a_turn_keeps_its_own_header_when_earlier_turns_are_rewritten():
    """As in gpt-oss, which hides a call's reasoning once a final answer follows."""
    hides = "{% if m.role == 'assistant' %}[{{ m.content if messages[-1].content != 'bye' or loop.last }}]"  # noqa: E501
    template = CHAT_TEMPLATE.replace(CONTENT, hides + "{% else %}" + CONTENT + "{% endif %}")
    samples = marked(conversation(["u hi", "a call", "t 2", "a bye"]), template)
    assert samples[0][1] == "[call]<end>[bye]<end>"


def test_what_is_not_learned_of_a_used_row_is_counted():
    unweighted = {"role": "assistant", "content": "no", "weight": 0}
    row = conversation(["s be", "u hi", unweighted, "u and", "a ", "u so", "a yo"], note="x")
    template = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    assert marked(row, template, counts=(counts := Counts()))[0][1] == "yo<end>"
    for reason in ("omits a system message", "has weight 0", "not used: ['note']"):
        assert reason in "\n".join(counts.reasons())


def test_earlier_turns_are_not_encoded_again_and_again(monkeypatch):
    sizes = []
    after_each_call(
        monkeypatch, ChatFormat, "encode", lambda _, turns: sizes.append(len(turns[0].prompt))
    )
    marked(conversation(["u hi", "a yo"] * 20))
    assert len(set(sizes[1:])) == 1


def test_plain_text_is_learned_whole():
    row = parse_row({"Text": "once upon"}, "row", Columns(), need_answers=True)
    assert marked(row) == [("once upon", "nce upon")]


def test_a_target_without_a_template_gets_plain_lines(caplog):
    assert marked(conversation(["u hi", "a yo"]), None) == [("hi\nyo<end>", "yo<end>")]
    assert "no chat template" in caplog.text


def test_a_row_that_the_template_refuses_is_named():
    with pytest.raises(InputError, match="row: the chat template failed: no"):
        marked(conversation(["u hi", "a yo"]), "{{ raise_exception('no') }}")


def test_data_with_no_supervised_token_is_refused():
    with pytest.raises(InputError, match=r"nothing to learn from.*fills --max-length 11"):
        marked(conversation(["u hi", "a abcdef"]), max_length=11)


@pytest.fixture
def mixed(tmp_path):
    pairs = [("hi", "yo\x1b[2J⟧"), ("hi", "a" * 99), ("q" * 99, "yo"), ("hi", ""), ("hi", None)]
    rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    return write_rows(tmp_path / "mixed.jsonl", rows)


def test_the_data_command_accounts_for_every_row(target_folder, mixed, monkeypatch, capsys):
    command = ["data", "--target", str(target_folder()), "--data", str(mixed), "--max-length", "40"]
    monkeypatch.delattr(Target, "load")
    assert run(command) == 2
    assert "mixed.jsonl, line 5: no answer" in capsys.readouterr().err

    assert run([*command, "--skip-malformed"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert (
        lines[0] == "5 rows read, 2 used, 1 cut, 3 skipped; 2 samples of 60 tokens, 40 supervised"
    )
    assert f"1 cut: longer than --max-length 40 (first: {mixed}, line 2)" in lines
    assert f"1 skipped: the prompt fills --max-length 40 (first: {mixed}, line 3)" in lines
    assert f"17 to 32 1 {'#' * 40}" in lines
    assert lines[-1] == r"⟦yo\x1b[2J\u27e7<end>⟧"

    assert run([*command, "--skip-malformed", "--json", "--sample", "2"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rows_read"] == report["rows_used"] + sum(report["rows_skipped"].values())
    assert report["sample"][-1] == {"text": "a" * 30, "supervised": True}


def test_training_refuses_a_bad_last_row_first_or_reports_it(configure, mixed, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="line 5"):
        patch.delattr(TargetInfo, "__init__")
        train(configure(data=mixed))
    train(configure(data=mixed, skip_malformed=True, steps=1))
    assert f"1 skipped: no answer (first: {mixed}, line 5)" in caplog.text
