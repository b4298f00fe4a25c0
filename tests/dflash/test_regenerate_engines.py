"""`regenerate` against the ways in which vLLM, SGLang and llama-server differ."""

import contextlib
import shutil

import pytest

pytest.importorskip("httpx2")

from dflash_reference import regenerate
from dflash_reference._commands.cli import run

from .chat_server import ChatServer, completion, contents, error, read_rows
from .engine_servers import LlamaServer, Sglang, Vllm
from .tiny import CHAT_TEMPLATE, make_tokenizer, write_rows

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if messages[0].content == 'bad' %}{{ raise_exception('no') }}{% endif %}" + CHAT_TEMPLATE
)
TOOLS = [{"type": "function", "function": {"parameters": {}, "name": "add"}}]
USER, OLD = {"role": "user", "content": "a"}, {"role": "assistant", "content": "old"}
START = "<start>u\na<end>\n<start>a\n"
each_engine = pytest.mark.parametrize("engine", [Vllm, Sglang, LlamaServer])
both_ways = pytest.mark.parametrize("by_ids", [True, False], ids=["ids", "chat"])


@pytest.fixture(scope="module")
def target(target_folder, tmp_path_factory):
    folder = shutil.copytree(target_folder(), tmp_path_factory.mktemp("engines") / "target")
    make_tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda engine: stack.enter_context(engine(make_tokenizer(TEMPLATE)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def answer(target, out):
    def answer(server, *rows, by_ids=True):
        data = write_rows(out.with_name("in.jsonl"), rows)
        return regenerate(target if by_ids else "t", data, out, server=server.url, concurrency=1)

    return answer


@each_engine
def test_the_prompts_are_trainings_with_tools_and_answers_in_a_row(engine, serve, answer, out):
    server = serve(engine)
    result = answer(server, {"messages": [USER, OLD, OLD, OLD], "tools": TOOLS})
    tools = '[{"type": "function", "function": {"parameters": {}, "name": "add"}}]'
    assert server.prompts == [tools + START + "new<end>\n<start>a\n" * turn for turn in range(3)]
    assert contents(out) == [["a", "new", "new", "new"]]
    assert result.reasons == ()


@each_engine
def test_special_tokens_inside_an_answer_are_kept(engine, serve, answer, out):
    server = serve(engine)
    server.answer = "call<start>add"
    answer(server, {"prompt": "a"})
    assert contents(out) == [["a", "call<start>add"]]


@each_engine
def test_tools_reach_a_prompt_that_the_server_builds(engine, serve, answer, caplog):
    server = serve(engine)
    assert answer(server, *[{"prompt": "a", "tools": TOOLS}] * 2, by_ids=False).rewritten == 2
    assert ['"name": "add"' in prompt for prompt in server.prompts] == [True, True]
    assert any("tool_choice" in request for request in server.requests) == (engine is Vllm)
    assert "may differ from training's" in caplog.text


@pytest.mark.parametrize("engine", [Vllm, Sglang])
def test_a_server_that_builds_the_prompt_starts_a_second_answer(engine, serve, answer, out):
    answer(server := serve(engine), {"messages": [USER, OLD, OLD]}, by_ids=False)
    assert server.prompts == [START, f"{START}new<end>\n<start>a\n"]
    assert contents(out) == [["a", "new", "new"]]


def test_an_echo_is_never_stored(serve, answer, out):
    result = answer(serve(LlamaServer), {"messages": [USER, OLD, OLD]}, by_ids=False)
    assert contents(out) == [["a", "new"]]
    assert "--no-prefill-assistant); the chat ends early" in str(result)


@each_engine
@both_ways
def test_a_long_prompt_gets_the_room_that_is_left(engine, by_ids, serve, answer, out):
    server = serve(engine)
    server.answer = "y" * 50
    result = answer(server, {"prompt": "x" * 380}, {"prompt": "x" * 400}, by_ids=by_ids)
    room = server.context - 380 - 8 - getattr(server, "reserved", 0)  # the template writes 8
    ((_, message),) = (row["messages"] for row in read_rows(out))
    assert (message["content"], message["finish_reason"]) == ("y" * room, "length")
    assert (result.rewritten, result.refused) == (1, 1)


@pytest.mark.parametrize("ending", ["<end>", "<end>\n"])
def test_an_end_of_turn_token_in_a_reply_is_not_doubled(ending, answer, out):
    with ChatServer() as server:
        server.reply = lambda *_: completion(f"new{ending}")
        result = answer(server, {"messages": [USER, OLD, USER]})
    assert contents(out) == [["a", "new", "a", "new"]]
    assert server.requests[-1]["messages"][1]["content"] == "new"
    assert "1 changed: the server's reply ends in an end-of-turn token" in str(result)


def test_ids_go_only_to_a_server_that_has_the_targets_vocabulary(serve, answer, out, caplog):
    server = serve(Vllm)
    server.tokenizer.add_tokens(["Vocabulary"])
    answer(server, {"prompt": "a"})
    assert contents(out) == [["a", "new"]]
    assert not any(isinstance(request.get("prompt"), list) for request in server.requests)
    assert "tokens where the target has" in caplog.text


def test_a_row_that_the_template_refuses_is_named(serve, answer):
    result = answer(serve(Vllm), {"prompt": "bad"}, {"prompt": "a"})
    assert (result.rewritten, result.refused) == (1, 1)
    assert "1 refused: the chat template failed" in str(result)


def test_a_run_fails_while_every_row_or_every_row_with_tools_is_refused(out, capsys):
    rows = [{"prompt": "a"}, {"prompt": "b", "tools": TOOLS}, {"prompt": "c", "tools": TOOLS}]
    data = write_rows(out.with_name("in.jsonl"), rows)
    with ChatServer() as server:

        def status(refused):
            server.script(**{prompt: [error(400)] for prompt in refused})
            arguments = "--target", "t", "--server", server.url, "--data", data, "--out", out
            return run(["regenerate", *map(str, arguments)])

        assert status("abc") == 2
        assert status("bc") == status("bc") == 1
        assert "every row with tools was refused" in capsys.readouterr().err
        assert contents(out) == [["a", "re a"]]
        assert status("c") == status("c") == 0
