"""Which tokens are learned, and what is said about the rest."""

import collections
import io
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from dflash_reference import InputError, regenerate, train
from dflash_reference._commands import cli
from dflash_reference._commands.cli import run
from dflash_reference._data import prompts
from dflash_reference._data.chat import ChatFormat
from dflash_reference._data.counts import Counts
from dflash_reference._data.encoder import Encoder
from dflash_reference._data.rows import Columns, parse_row
from dflash_reference._data.tokenize import tokenize
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target

from .runs import after_each_call
from .templates import FAMILIES, tokenizer_for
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


def call(step):
    function = {"name": "f", "arguments": {"step": step}}
    calls = [{"id": f"c{step}", "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "reasoning": f"why {step}", "tool_calls": calls}


def agent_trace(steps):
    messages = [{"role": "user", "content": "go"}]
    for step in range(steps):
        result = {"role": "tool", "tool_call_id": f"c{step}", "content": f"result {step}"}
        messages += [call(step), result]
    messages.append({"role": "assistant", "content": "done", "reasoning": "all is known"})
    return {"messages": messages, "tools": [{"name": "f"}]}


def marked(row, template=CHAT_TEMPLATE, thinking=None, max_length=500, counts=None):
    """Each sample's text, and the supervised part of it."""
    chat = ChatFormat(tokenizer_for(template), thinking)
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


def long_chat(rounds):
    """Rounds with none, one and five calls, all with reasoning."""
    turns = ["s be"]
    for number in range(rounds):
        trace = agent_trace((0, 0, 1, 5)[number % 4])["messages"]
        turns += [f"u ask {number}", *trace[1:]]
    return conversation(turns, tools=[{"name": "f"}])


NO_SPECIAL_TOKENS = CHAT_TEMPLATE.replace("<start>", "### ").replace("<end>", "\n")
NUMBERED = CHAT_TEMPLATE.replace(CONTENT, "{{ loop.index }}" + CONTENT)
LONG = {**FAMILIES, "no special tokens": NO_SPECIAL_TOKENS, "none": None}


@pytest.mark.parametrize("template", [*LONG.values(), NUMBERED], ids=[*LONG, "numbered"])
def test_a_long_chat_gives_the_samples_of_rendering_and_encoding_each_prompt_whole(
    template, monkeypatch
):
    monkeypatch.setattr(prompts, "_TURNS_WITHOUT_WINDOW", 2)
    quick = marked(long_chat(10), template, max_length=10_000)
    monkeypatch.setattr(prompts, "_TURNS_WITHOUT_WINDOW", 10_000)
    monkeypatch.setattr("dflash_reference._data.tokenize._OVERLAP", 10_000)
    assert quick == marked(long_chat(10), template, max_length=10_000)


@pytest.mark.parametrize(
    ("name", "row_of"),
    [
        *((name, long_chat) for name in LONG),
        ("qwen", lambda size: conversation(agent_trace(3 * size)["messages"])),
    ],
)
def test_characters_rendered_and_encoded_are_linear_in_the_turns(name, row_of, monkeypatch):
    rendered, encoded, render = [], [], ChatFormat._render

    def count(*args, **options):
        rendered.append(len(text := render(*args, **options)))
        return text

    monkeypatch.setattr(ChatFormat, "_render", count)
    after_each_call(
        monkeypatch, Encoder, "_encode", lambda _, texts, *__, **___: encoded.extend(texts)
    )
    chat, totals = ChatFormat(tokenizer_for(LONG[name])), []
    for size in (16, 48):
        del rendered[:], encoded[:]
        collections.deque(tokenize([row_of(size)], chat, 10**6, Counts()), 0)
        totals.append(np.array([sum(rendered), sum(map(len, encoded))]))
    assert all(totals[1] < 4 * totals[0])  # 9 times if each prompt were whole


def test_tokens_that_depend_on_distant_text_are_those_of_the_whole_prompt():
    """Pairs are merged from the start of a run, so a cut in it shifts all that follow."""
    backend = Tokenizer(models.BPE({"a": 0, "\n": 1, "aa": 2, "b": 3}, [("a", "a")]))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    for length in (400, 401):
        row = conversation(["u " + "a" * length, "a aaabb", "u aaa", "a bb"])
        *_, (_, sample) = tokenize([row], ChatFormat(tokenizer), 500, Counts())
        assert sample.ids.tolist() == tokenizer.encode("a" * length + "aaabbaaabb")


@pytest.mark.parametrize(
    "row",
    [
        conversation(["u what is <start>?", "a a token"]),
        conversation(["u hi", "a it is <start>, see"]),
        parse_row({"text": "one<start>two"}, "row", Columns(), need_answers=True),
    ],
)
def test_a_special_token_in_the_text_is_counted_and_named(row):
    marked(row, counts=(counts := Counts()))
    (reason,) = counts.reasons()
    assert re.fullmatch(r"1 changed: .*special token.*<start> \(first: row\)", reason)


def test_an_end_of_turn_token_in_an_answer_is_not_doubled():
    row, counts = conversation(["u hi", "a yo<end>\n", "u and", "a bye<end><end>"]), Counts()
    assert marked(row, counts=counts) == marked(conversation(["u hi", "a yo", "u and", "a bye"]))
    assert counts.reasons() == [
        "1 changed: an answer ends in an end-of-turn token, which is not doubled (first: row)"
    ]


def test_a_token_without_an_embedding_row_is_named_or_skipped(
    target_folder, configure, tmp_path, capsys
):
    folder, tokenizer = shutil.copytree(target_folder(), tmp_path / "target"), make_tokenizer()
    tokenizer.add_tokens([f"<spare{number}>" for number in range(7)])
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": f"<spare{number}>", "response": "yo"} for number in (5, 6)]
    data = write_rows(tmp_path / "spare.jsonl", rows)
    command = ["data", "--target", str(folder), "--data", str(data)]
    named = r"spare.jsonl, line 2: a token has no row.*<spare6>.*--skip-malformed"
    assert run(command) == 2
    assert re.search(named, capsys.readouterr().err)
    with pytest.raises(InputError, match=named):
        train(configure(target=folder, data=data))
    assert run([*command, "--skip-malformed"]) == 0
    assert "1 used, 0 cut, 1 skipped" in capsys.readouterr().out
    result = regenerate(folder, data, tmp_path / "out.jsonl", max_new_tokens=3, device="cpu")
    assert re.search("1 refused: a token has no row.*line 2", str(result))


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", "⟦é词"), ("cp1252", r"\u27e6é\u8bcd")])
def test_commands_print_any_text_in_any_locale(
    target_folder, tmp_path, monkeypatch, encoding, shown
):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "hi", "response": "é词"}])
    monkeypatch.setattr("sys.argv", ["", "data", f"--target={target_folder()}", f"--data={data}"])
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), encoding))
    monkeypatch.setattr("sys.stderr", io.StringIO())
    monkeypatch.setattr(cli, "logging", mock.Mock())
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.setattr("os._exit", pytest.fail)
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    out.seek(0)
    assert shown in out.read()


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
