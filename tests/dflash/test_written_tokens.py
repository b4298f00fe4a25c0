"""`train` learns the tokens that the target wrote in `regenerate`, after the prompt that it saw."""

import datetime
import json
import types

import pytest
import transformers
from transformers.utils import chat_template_utils

from dflash_reference import regenerate
from dflash_reference._data.chat import ChatFormat
from dflash_reference._data.counts import Counts
from dflash_reference._data.rows import Columns, parse_row
from dflash_reference._data.sources import Source
from dflash_reference._data.tokenize import tokenize
from dflash_reference._decoding.generation import Completion, complete

from .chat_server import ChatServer, completion, error, read_rows
from .engine_servers import LlamaServer, Vllm
from .templates import DEEPSEEK, FAMILIES, GEMMA, HARMONY, LLAMA, MISTRAL, QWEN, tokenizer_for
from .test_regenerate_local import answer_with
from .test_supervision import agent_trace, call, conversation, marked
from .tiny import TARGETS, write_rows

ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>yo"
RAW_CALL = '<|channel|>commentary to=functions.f json<|message|>{"a":1}'
THOUGHT, GEMMA_CALL = "<|channel>thought\nhm<channel|>", "<|tool_call>call:f<tool_call|>"
# What each family writes, in ways that its template would not give back, and its stop token.
WRITTEN = {
    "harmony": (ANALYSIS + FINAL, "<|return|>"),
    "gemma": (THOUGHT + " yo\n", "<turn|>"),
    "qwen": ("<think>hm \n\n</think>yo", "<end>"),
    "llama": (" yo \n", "<start>"),
    "mistral": ("[THINK]hm[/THINK]yo", "<end>"),
    "deepseek": ("hm\n</think> yo", "<end>"),
}
CHAT = {"prompt": "and", "history": [["hi", "old"], ["so", "old"]], "system": "be"}


def learned(rows, chat, counts=None):
    """The ids before and in each run of supervised tokens."""
    for _, sample in tokenize(rows, chat, 10_000, counts or Counts()):
        marks = [False, *sample.supervised.tolist(), False]
        edges = [at for at in range(len(marks) - 1) if marks[at] != marks[at + 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield sample.ids[:start].tolist(), sample.ids[start:end].tolist()


class Job:
    """`regenerate` in process, with a target that writes `ids` and then `stop`."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.seen = folder, folder / "out.jsonl", []
        answer_with(monkeypatch, self._complete)

    def use(self, family, text=None, stop=None):
        self.tokenizer = tokenizer_for(FAMILIES[family])
        self.tokenizer.save_pretrained(self.folder / "target")
        model = TARGETS["llama"]()
        model.resize_token_embeddings(280, mean_resizing=False)
        model.save_pretrained(self.folder / "target")
        self.ids = self.tokenizer.encode(text or WRITTEN[family][0])
        self.stop = self.tokenizer.convert_tokens_to_ids(stop or WRITTEN[family][1])
        return self

    def _complete(self, _target, prompts, *_):
        self.seen += [(ids, self.ids + [self.stop] * bool(self.stop)) for ids in prompts]
        return [Completion(self.ids, self.stop)] * len(prompts)

    def run(self, *rows, **flags):
        data = write_rows(self.folder / "in.jsonl", rows)
        return regenerate(self.folder / "target", data, self.out, device="cpu", **flags)

    def learned(self, tokenizer=None, thinking=None):
        self.counts, chat = Counts(), ChatFormat(tokenizer or self.tokenizer, thinking)
        return list(learned(Source(self.out).read(need_answers=True), chat, self.counts))

    def edit(self, change):
        (row,) = read_rows(self.out)
        change(row["messages"])
        write_rows(self.out, [row])


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_turn_is_learned_as_written_on_another_day_and_without_the_flag(
    job, family, monkeypatch
):
    job.use(family).ids += job.tokenizer.encode("é")[:1]  # half a character
    job.run(CHAT, agent_trace(2), thinking=True)
    later = types.SimpleNamespace(now=lambda: datetime.datetime(2099, 1, 1))
    monkeypatch.setattr(chat_template_utils, "datetime", later)
    assert len(job.seen) == 3 + 3
    assert sorted(job.learned()) == sorted(job.seen)
    assert not job.counts.reasons()


def test_a_real_targets_sampled_bytes_are_learned_as_written(target_folder, tmp_path, monkeypatch):
    seen = []

    def watch(target, prompts, *rest):
        answers = complete(target, prompts, *rest)
        for prompt, (ids, stop) in zip(prompts, answers, strict=True):
            seen.append((prompt, ids + [stop] * bool(stop)))
        return answers

    answer_with(monkeypatch, watch)
    data, out = write_rows(tmp_path / "in.jsonl", [{"prompt": "hi"}]), tmp_path / "out.jsonl"
    regenerate(target_folder(), data, out, max_new_tokens=24, temperature=1.0, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(target_folder())
    assert tokenizer.encode(tokenizer.decode(seen[0][1])) != seen[0][1]
    assert list(learned(Source(out).read(need_answers=True), ChatFormat(tokenizer))) == seen


@pytest.mark.parametrize("family", ["harmony", "gemma"])
def test_channels_are_stored_as_fields_which_another_target_can_learn(job, family):
    job.use(family).run({"prompt": "hi", "category": "math"}, thinking=True)
    (row,) = read_rows(job.out)
    answer = row["messages"][1]
    assert (answer["content"].strip(), answer["reasoning_content"]) == ("yo", "hm")
    assert row["category"] == "math"
    ((_, ids),) = job.learned(other := tokenizer_for(QWEN))
    assert other.decode(ids).startswith("<think>\nhm\n</think>\n\nyo")
    assert "of another tokenizer or template" in job.counts.reasons()[0]


def test_a_call_in_channels_is_stored_as_a_call(job):
    result = job.use("harmony", ANALYSIS + RAW_CALL, "<|call|>").run(CHAT)
    function = read_rows(job.out)[0]["messages"][-1]["tool_calls"][0]["function"]
    assert function == {"name": "f", "arguments": {"a": 1}}
    assert "the target calls a tool" in str(result)
    assert job.learned() == job.seen


def test_an_edited_answer_and_those_after_it_are_learned_from_their_text(job):
    job.use("llama").run(CHAT)
    job.edit(lambda messages: messages[4].update(content="new"))
    first, *others = job.learned()
    assert first == job.seen[0]
    assert [job.tokenizer.decode(ids) for _, ids in others] == ["new<end>", "yo<end>"]
    assert "new" in job.tokenizer.decode(others[1][0])
    assert "was edited" in job.counts.reasons()[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"version": 2}, "a newer release"), ({"ids": "?"}, "edited"), ({"shared": 3}, "edited")],
)
def test_ids_that_are_damaged_or_of_a_later_version_are_not_used(job, change, reason):
    job.use("llama").run(CHAT)
    job.edit(lambda messages: messages[2]["target_tokens"].update(change))
    assert [job.tokenizer.decode(ids) for _, ids in job.learned()] == ["yo<end>"] * 3
    assert reason in job.counts.reasons()[0]


def test_a_weight_of_0_leaves_the_other_answers_exact(job):
    job.use("qwen").run(CHAT)
    job.edit(lambda messages: messages[2].update(weight=0))
    assert job.learned() == job.seen[1:]


def test_a_flag_for_another_thinking_mode_overrules_the_ids(job):
    job.use("qwen").run({"prompt": "hi"})
    assert job.learned(thinking=True) == job.seen  # which is this template's default
    ((_, ids),) = job.learned(thinking=False)
    assert job.tokenizer.decode(ids) == "yo<end>"
    assert "another thinking mode" in job.counts.reasons()[0]


def test_no_thinking_keeps_the_ids_if_it_changes_no_prompt_and_no_answer(job):
    job.use("llama").ids += job.tokenizer.encode("é")[:1]  # which no text gives
    job.run(CHAT)
    assert job.learned(thinking=False) == job.seen
    assert not job.counts.reasons()


def test_no_thinking_drops_stored_reasoning_although_the_prompts_stay(job):
    job.use("harmony").run({"prompt": "hi"})
    ((_, ids),) = job.learned(thinking=False)
    assert job.tokenizer.decode(ids) == FINAL + "<|return|>"


def test_version_1_of_the_stored_ids_is_read():
    record = {
        "version": 1,
        "chat_format": "b6d91064f6c44995",
        "shared": 0,
        "ids": "eJwLZmBgcAdiFyD2BWJJIL4DxBFA7AdlAwA9DAOj",
        "answer_length": 4,
        "check": "ef9b457800340c3e",
    }
    answer = {"role": "assistant", "content": "yo", "target_tokens": record}
    assert marked(conversation(["u hi", answer])) == [("then: yo ", " yo ")]


def test_a_trace_goes_on_after_cut_turns_and_grows_linearly(job):
    job.use("llama").stop = None
    job.run(agent_trace(10), agent_trace(30))
    short, long = map(len, job.out.read_text().splitlines())
    assert long < 3 * short
    assert len(job.seen) == 11 + 31
    assert sorted(job.learned()) == sorted(job.seen)


def test_the_output_can_be_regenerated_again(job):
    job.use("llama").run(agent_trace(2))
    (row,) = read_rows(job.out)
    job.use("qwen").out, job.seen = job.folder / "again.jsonl", []
    job.run(row)
    assert len(job.seen) == 3
    assert job.learned() == job.seen


class WithIds(Vllm):
    """Returns the ids too, and ends in half a character."""

    def generate(self, request, ids):
        response = super().generate(request, ids)
        if request.get("return_token_ids"):
            written = self.tokenizer.encode(self.answer + "é")[:-1]
            response.body["choices"][0]["token_ids"] = [*written, self.tokenizer.eos_token_id]
        return response


class WithSpecialTokens(LlamaServer):
    def hides(self, request):
        return False


@pytest.mark.parametrize(
    ("engine", "family", "text", "ending"),
    [
        (WithIds, "llama", " yo \n", "\N{REPLACEMENT CHARACTER}<end>"),
        (WithSpecialTokens, "qwen", "yo \n", "<end>"),
        (WithSpecialTokens, "harmony", ANALYSIS + RAW_CALL, "<|call|>"),
    ],
)
def test_what_a_server_writes_after_token_ids_is_learned(job, engine, family, text, ending):
    data = write_rows(job.folder / "in.jsonl", [agent_trace(1)])
    with engine(job.use(family).tokenizer) as server:
        server.answer = text
        regenerate(job.folder / "target", data, job.out, server=server.url)
    turns = [tuple(map(job.tokenizer.decode, each)) for each in job.learned()]
    assert turns == [(prompt, text + ending) for prompt in server.prompts]
    assert len(turns) == 2


def test_a_server_answers_each_turn_of_a_trace_on_its_recorded_history(tmp_path):
    trace, out = agent_trace(4), tmp_path / "out.jsonl"
    own = [{"id": "x", "type": "function", "function": {"name": "own", "arguments": "{}"}}]
    replies = {"result 0": [completion("")], "result 3": [error(400)]}
    with ChatServer() as server:
        server.script(go=[completion(None, "tool_calls", tool_calls=own)], **replies)
        data = write_rows(tmp_path / "in.jsonl", [trace])
        result = regenerate("t", data, out, server=server.url, thinking=False)
    assert server.asked == ["go", *(f"result {step}" for step in range(4))]
    assert "own" not in json.dumps(server.requests)
    assert all(words in str(result) for words in ("answer is empty", "1 rewritten"))
    (row,) = Source(out).read(need_answers=True)
    samples = marked(row, QWEN)
    answers = ['{"name": "own", "arguments": {}}<end>', "re result 1<end>", "re result 2<end>"]
    assert [supervised for _, supervised in samples] == answers
    assert [text.count('"step"') for text, _ in samples] == [0, 2, 3]
    assert all(text.endswith(f"</think>\n\n{answer}") for text, answer in samples)


@pytest.mark.parametrize(
    ("template", "text", "stop"),
    [
        (HARMONY, ANALYSIS + FINAL, "<|return|>"),
        (HARMONY, ANALYSIS + RAW_CALL, "<|call|>"),
        (HARMONY, " to=functions.f<|channel|>commentary<|message|>{}", "<|call|>"),
        (GEMMA, THOUGHT + "yo ", "<turn|>"),
        (GEMMA, THOUGHT + GEMMA_CALL, "<|tool_response>"),
    ],
)
def test_raw_channels_of_the_last_release_or_of_a_server_are_learned(template, text, stop):
    cut = {"role": "assistant", "content": text[:-3], "finish_reason": "length"}
    row = conversation(["u hi", f"a {text}", "u and", f"a {text}{stop}", "u so", cut])
    tokenizer, counts = tokenizer_for(template), Counts()
    turns = [
        list(map(tokenizer.decode, each)) for each in learned([row], ChatFormat(tokenizer), counts)
    ]
    assert [answer for _, answer in turns] == [text + stop, text + stop, text[:-3]]
    assert turns[0][0].endswith(("<|start|>assistant", "<|turn>model\n"))
    assert ("the prompts are those of --thinking" in str(counts.reasons())) == (template is GEMMA)
    assert len(counts.reasons()) == 1 + (template is GEMMA)  # and the stop token in the text


JSON_CALL = '{"name": "f", "arguments": {"step": 0}}'
HARMONY_CALL = ' to=functions.f<|channel|>commentary json<|message|>{"step": 0}<|call|>'
PREAMBLE = "<|channel|>commentary<|message|>so<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("template", "calling", "final"),
    [
        (HARMONY, ANALYSIS + PREAMBLE + HARMONY_CALL, ANALYSIS + FINAL + "<|return|>"),
        (
            GEMMA,
            f"<|channel>thought\nhm\n<channel|>so{GEMMA_CALL}<|tool_response>",
            THOUGHT + "yo<turn|>",
        ),
        (QWEN, f"<think>\nhm\n</think>\n\nso{JSON_CALL}<end>", "<think>\nhm\n</think>\n\nyo<end>"),
        (LLAMA, f"{JSON_CALL}<end>", "yo<end>"),
        (MISTRAL, f"[THINK]hm[/THINK][CALLS]{JSON_CALL}<end>", "[THINK]hm[/THINK]yo<end>"),
        (DEEPSEEK, 'hm</think>so<|call|>f{"step": 0}<end>', "hm</think>yo<end>"),
    ],
)
def test_a_servers_parsed_fields_are_written_back(template, calling, final):
    last = {"role": "assistant", "content": "yo", "reasoning": "hm"}
    turns = ["s be", "u hi", call(0) | {"content": "so", "reasoning_content": "hm"}, "t 2", last]
    tokenizer = tokenizer_for(template)
    answers = learned([conversation(turns, row=1)], ChatFormat(tokenizer))
    assert [tokenizer.decode(ids) for _, ids in answers] == [calling, final]


def test_a_call_is_learned_when_the_prompt_closes_the_thought():
    row = parse_row(agent_trace(1), "row", Columns(), need_answers=True)
    assert marked(row, GEMMA, thinking=False)[0][1] == GEMMA_CALL + "<|tool_response>"
