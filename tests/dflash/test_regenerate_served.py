"""`regenerate` through a server: faults, interruptions and the stored format."""

import email.utils
import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc

import anyio
import pytest

pytest.importorskip("httpx2")

from dflash_reference import InputError, regenerate
from dflash_reference._base.errors import RunError
from dflash_reference._commands.cli import run
from dflash_reference._regenerate import client, journal
from tests.harness import PATIENCE, ROOT, wait

from .chat_server import (
    HANG_UP,
    ChatServer,
    Response,
    completion,
    contents,
    error,
    read_rows,
)
from .runs import Stop
from .tiny import write_rows

PROMPTS = ["a", "b", "c", "d", "e"]
ANSWERED = [[prompt, f"re {prompt}"] for prompt in PROMPTS]
VERSION_1 = ROOT / "tests" / "formats" / "v1" / "regenerate"


class Setup:
    def __init__(self, folder, server):
        self.server, self.data, self.out = server, folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.progress" / "journal"
        self.arguments = ["regenerate", "--target", "t", "--server", server.url]
        self.arguments += ["--data", str(self.data), "--out", str(self.out)]
        self.ask(PROMPTS)

    def ask(self, prompts):
        write_rows(self.data, [{"prompt": prompt} for prompt in prompts])

    def run(self, **changes):
        usual = {"target": "t", "data": self.data, "out": self.out, "server": self.server.url}
        return regenerate(**{**usual, **changes})

    def run_until(self, rows):
        def stop(done, _total):
            if done == rows:
                raise Stop

        with pytest.raises(Stop):
            self.run(concurrency=1, on_row=stop)
        self.server.requests.clear()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)
    with ChatServer() as server:
        yield Setup(tmp_path, server)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Those between tries are noted, and take no time."""
    noted = []

    async def sleep(seconds):
        noted.append(seconds)

    monkeypatch.setattr(anyio, "sleep", sleep)
    return noted


def chat(*turns, **more):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [
        turn if isinstance(turn, dict) else {"role": roles[turn[0]], "content": turn[2:]}
        for turn in turns
    ]
    return {"messages": messages, **more}


def test_each_turn_is_rewritten_on_the_rewritten_history(job):
    old = {"role": "assistant", "content": "old", "reasoning": "old thought"}
    context = {"role": "assistant", "content": "kept", "weight": 0}
    rows = [chat("s be", "u a", old, "u b", old, "u c"), chat("u d", context, "u e", old)]
    write_rows(job.data, [*rows, {"question": "f", "answer": "old", "id": 7}, {"text": "plain"}])
    job.server.script(a=[completion("new", reasoning_content="hm")])
    result = job.run(concurrency=1)

    first, second, third, text = read_rows(job.out)
    new = {"role": "assistant", "content": "new", "reasoning_content": "hm"}
    assert first == chat("s be", "u a", new, "u b", "a re b", "u c", "a re c", row=1)
    assert job.server.requests[3]["messages"] == first["messages"][:-1]
    assert second == chat("u d", context, "u e", "a re e", row=2)
    assert (third, text) == (chat("u f", "a re f", row=3), {"row": 4, "text": "plain"})
    assert (result.rows, result.rewritten, result.copied, result.new_tokens) == (4, 3, 1, 15)
    assert all(words in str(result) for words in ("tokens/s", "1 copied: plain text", "['id']"))


def test_a_new_call_ends_a_chat_that_has_no_results(job):
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"x": 1}}]}
    tools = [{"name": "add"}]
    write_rows(job.data, [chat("u a", call, "t two", tools=tools), chat("u b", call, "u c")])
    new_call = {"id": "i", "type": "function", "function": {"name": "add", "arguments": '{"x": 2}'}}
    job.server.script(b=[completion(None, "tool_calls", tool_calls=[new_call])])
    result = job.run(concurrency=1)

    assert contents(job.out) == [["a", "", "two", "re two"], ["b", ""]]
    trace, ended = (row["messages"] for row in read_rows(job.out))
    assert (trace[1]["weight"], trace[1]["target_turn"]["content"]) == (0, "re a")
    assert ended[-1]["tool_calls"][0]["function"]["arguments"] == {"x": 2}
    request = job.server.requests[2]
    (sent,) = request["messages"][1]["tool_calls"]
    assert sent["function"]["arguments"] == '{"x": 1}'
    assert request["messages"][2]["tool_call_id"] == sent["id"]
    assert request["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert "1 changed: the target calls a tool" in str(result)


def test_every_row_is_accounted_for(job, capsys):
    rows = [chat("u cut", "a x", "u never"), chat("u a", "a x", "u long"), "malformed"]
    write_rows(job.data, rows + [chat(f"u {each}") for each in ("long", "empty", "rude", "b")])
    job.server.script(
        cut=[completion("half", "length")],
        long=[error(400, "9001 tokens are too many")] * 2,
        empty=[completion(None)],
        rude=[completion("I", "content_filter")],
    )
    assert run(job.arguments) == 2
    assert "line 3" in capsys.readouterr().err
    assert not job.server.requests

    assert run([*job.arguments, "--skip-malformed"]) == 0
    assert contents(job.out) == [["cut", "half"], ["a", "re a"], ["b", "re b"]]
    assert read_rows(job.out)[0]["messages"][-1]["finish_reason"] == "length"
    assert job.server.asked.count("long") == 2
    summary = capsys.readouterr().out
    assert "7 rows: 3 rewritten, 0 copied, 1 malformed, 3 refused, 0 remain" in summary
    assert f"1 refused: HTTP 400: N tokens are too many (first: {job.data}, line 4)" in summary
    assert "1 changed: an answer is cut at the token limit; the chat ends early" in summary


def test_an_empty_prompt_is_reported(job):
    job.ask(["a", " "])
    (reason,) = job.run().reasons
    assert "message is empty" in reason
    assert "line 2" in reason


def test_a_slow_row_holds_up_no_other_and_keeps_its_place(job):
    prompts = ["slow", *["same"] * 30, "last"]
    last_came = threading.Event()
    job.server.reply = lambda prompt, _: {
        "slow": lambda: wait(last_came),
        "last": last_came.set,
    }.get(prompt, lambda: None)()
    job.ask(prompts)
    job.run(concurrency=2, temperature=0.5)
    assert contents(job.out) == [[prompt, f"re {prompt}"] for prompt in prompts]
    assert len({request["seed"] for request in job.server.requests[1:]}) == len(prompts)


def test_concurrency_is_reached_and_not_exceeded(job):
    together, asked = threading.Barrier(3, timeout=PATIENCE), []

    def reply(prompt, _):
        if prompt in PROMPTS[:3]:
            together.wait()

    job.server.reply = reply
    job.run(concurrency=3, on_row=lambda done, _: asked.append(len(job.server.asked) - done))
    assert asked[0] == max(asked) == 2


def test_passing_faults_are_retried_with_growing_pauses(job, pauses):
    faults = [error(500), error(503), error(408), HANG_UP, Response(200, b"<html>")]
    faults += [Response(200, body) for body in ([], {"choices": []}, {"error": "late"})]
    faults += [completion("half", "abort"), completion({"not": "text"}), completion("\ud83d")]
    faults += [completion("half", None)]
    job.server.script(b=faults)
    assert job.run(retries=len(faults)).remaining == 0
    assert contents(job.out) == ANSWERED
    assert len(pauses) == len(faults)
    assert all(0.5 <= pause / min(2**number, 60) <= 1 for number, pause in enumerate(pauses))


def test_a_server_may_give_no_reasons_or_its_own(job, caplog):
    bare = Response(200, {"choices": [{"message": {"content": "hi"}}]})
    others = {"b": completion("x", None), "c": completion("x", "EOS")}
    others["d"] = completion("x", "max_tokens")
    job.server.reply = lambda prompt, _: others.get(prompt, bare)
    assert job.run(max_new_tokens=3).new_tokens is None
    ends = [row["messages"][-1].get("finish_reason") for row in read_rows(job.out)]
    assert ends == [None, "length", None, "length", None]
    assert caplog.text.count("gives no finish_reason") == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Response(200, {"error": "not loaded"}), "no chat completion in .*not loaded"),
        (completion("half", "abort"), "finish_reason is 'abort'"),
        (Response(502, b"<html>...</html>"), r"HTTP 502: Bad Gateway\. Remedy"),
    ],
)
def test_a_reply_that_is_no_answer_is_described(job, reply, cause):
    job.server.reply = lambda *_: reply
    with pytest.raises(RunError, match=cause):
        job.run(retries=0)


def test_a_server_that_takes_no_seed_is_asked_for_no_row(job):
    job.server.reply = lambda _, request: "seed" in request and error(400, "no seed")
    with pytest.raises(RunError, match=r"refuses every request.*no seed"):
        job.run(temperature=1)
    assert not job.server.asked


def test_a_local_server_needs_no_proxy_and_a_bad_proxy_is_named(job, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("all_proxy", job.server.url.replace("http://", "odd://me:sesame@"))
    with pytest.raises(InputError, match="_PROXY") as failure:
        job.run(server=job.server.url.replace("http", "https"))
    assert "sesame" not in str(failure.value)
    assert job.run().rewritten == 5


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions"])
def test_the_address_may_be_short_or_whole(job, path):
    assert job.run(server=job.server.url.replace("/v1", path), limit=1).rewritten == 1


def test_retry_after_is_obeyed(job, pauses):
    date = email.utils.formatdate(time.time() + 3000, usegmt=True)
    job.server.script(b=[error(429, Retry_After=value) for value in (100, date, "soon", 9000)])
    with pytest.raises(RunError, match=r"run again in 2\.5 hours"):
        job.run()
    assert 100 < pauses[0] <= 101
    assert 2000 < pauses[1] <= 3002
    assert pauses[2] <= 4


def test_a_request_that_hangs_times_out(job):
    job.server.reply = lambda *_: wait(job.server.closing)
    with pytest.raises(RunError, match=r"no reply within --timeout 0\.01"):
        job.run(timeout=0.01, retries=1)


def test_a_row_that_keeps_failing_remains_for_the_next_run(job, capsys):
    job.server.script(b=[error(500)] * 3)
    assert run([*job.arguments, "--retries", "2"]) == 1
    assert "4 rewritten, 0 copied, 0 malformed, 0 refused, 1 remain" in capsys.readouterr().out
    assert contents(job.out) == ANSWERED[:1] + ANSWERED[2:]
    job.server.requests.clear()
    assert run(job.arguments) == 0
    assert (contents(job.out), job.server.asked) == (ANSWERED, ["b"])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (error(401), "DFLASH_API_KEY"),
        (error(404, "no such model"), "no such model.*--model"),
        (error(307, Location="/elsewhere"), "HTTP 307"),
        (error(400, "max_tokens is too large"), "refuses every request.*max_tokens"),
    ],
)
def test_an_error_for_all_rows_stops_at_once_and_leaves_nothing(job, pauses, reply, cause):
    job.server.reply = lambda *_: reply
    with pytest.raises(RunError, match=cause):
        job.run()
    assert not job.server.asked + pauses
    assert os.listdir(job.out.parent) == [job.data.name]


def test_a_closed_port_is_named(job):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="cannot connect"):
            job.run(server=f"http://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize("reply", [error(502), error(401), error(400)])
def test_a_server_that_goes_down_stops_the_run(job, reply):
    job.server.reply = lambda *_: reply if "c" in job.server.asked else None
    with pytest.raises(RunError, match=f"HTTP {reply.status}") as failure:
        job.run(concurrency=1)
    assert "2 rewritten, 0 copied, 0 malformed, 0 refused, 3 remain" in failure.value.__notes__[0]
    assert "d" not in job.server.asked


def test_penalties_are_turned_off_unless_the_server_is_strict(job, caplog):
    job.run(limit=1, model="served", thinking=False)
    expected = {"model": "served", "temperature": 0, "repetition_penalty": 1, "max_tokens": 2048}
    assert job.server.requests[-1].items() >= expected.items()
    assert job.server.requests[-1]["chat_template_kwargs"]["enable_thinking"] is False
    job.server.reply = lambda _, request: "repetition_penalty" in request and error(422)
    assert job.run(model="served", thinking=False).rewritten == 5
    assert "own defaults" in caplog.text


def test_the_key_is_sent_and_never_shown_or_stored(job, monkeypatch, capsys, caplog):
    monkeypatch.setenv(client.KEY_VARIABLE, "sesame\n")
    write_rows(job.data, [chat("u a", "a x", "u b"), chat("u c")])
    job.server.script(b=[error(400, "sesame is poor")], c=[error(401, "sesame is wrong")])
    assert run([*job.arguments, "--concurrency", "1"]) == 1
    monkeypatch.setenv(client.KEY_VARIABLE, "sesame\nmore")
    assert run(job.arguments) == 2
    assert job.server.keys == {"Bearer sesame"}
    shown = "".join(capsys.readouterr()) + caplog.text + job.journal.read_text()
    assert "*** is poor" in shown
    assert "sesame" not in shown


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_loses_no_row_and_a_second_run_is_refused(job, number):
    last_came = threading.Event()

    def reply(prompt, _):
        if prompt == "e":  # so b, c and d are stored
            last_came.set()
        if prompt in ("a", "e"):
            wait(job.server.closing)

    job.server.reply = reply
    script = (
        "import signal, sys; sys.modules['torch'] = None;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from dflash_reference._commands.cli import main; main()"
    )
    command = [sys.executable, "-c", script, *job.arguments, "--concurrency", "2"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait(last_came)
            with pytest.raises(InputError, match="another run is using"):
                job.run()
        finally:
            process.send_signal(number)
        log = process.communicate(timeout=PATIENCE)[1]
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert "3 rewritten" in log
        assert "Traceback" not in log
    assert not job.out.exists()

    with ChatServer() as moved:
        job.run(server=moved.url)
    assert (contents(job.out), sorted(moved.asked)) == (ANSWERED, ["a", "e"])


def test_a_journal_that_is_torn_anywhere_resumes(job):
    job.run_until(3)
    whole = job.journal.read_bytes()
    ends = [place + 1 for place, byte in enumerate(whole) if byte == ord("\n")]
    for size in (0, 5, ends[0] - 1, ends[0], ends[2] - 30, ends[2] - 1, ends[2]):
        job.journal.write_bytes(whole[:size])
        job.run(concurrency=1)
        kept = sum(end <= size for end in ends[1:])
        assert (contents(job.out), job.server.asked) == (ANSWERED, PROMPTS[kept:])
        job.out.unlink()
        job.server.requests.clear()


def test_a_damaged_line_is_answered_again(job, caplog):
    job.run_until(3)
    job.journal.write_bytes(job.journal.read_bytes().replace(b"re b", b"\0\0\0\0"))
    job.run(concurrency=1)
    assert (contents(job.out), job.server.asked) == (ANSWERED, ["b", "d", "e"])
    assert "1 damaged line" in caplog.text


@pytest.mark.parametrize(("last_write", "asked"), [(b"re c", ["c", "d", "e"]), (b"sha256", [])])
def test_a_full_disk_loses_no_row(job, monkeypatch, last_write, asked):
    write_all = journal._write_all

    def fill_up(file, data):
        write_all(file, data[:20] if last_write in data else data)
        if last_write in data:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="free some space"):
        patch.setattr(journal, "_write_all", fill_up)
        job.run(concurrency=1)
    assert not job.out.exists()
    job.server.requests.clear()
    job.run(concurrency=1)
    assert (contents(job.out), job.server.asked) == (ANSWERED, asked)


@pytest.mark.parametrize(
    ("prompts", "changes", "cause"),
    [
        (PROMPTS, {"temperature": 0.5}, "--temperature changed from 0.0 to 0.5"),
        (PROMPTS, {"model": "other"}, "--model changed from t to other"),
        (PROMPTS, {"server": None}, "--server changed from True to False"),
        (["a", "c", "d"], {}, "--data changed: .*line 2"),
        (["a", "b"], {}, "--data changed: row 3"),
        (["a", None, "c"], {"skip_malformed": True}, "--data changed: row 2"),
    ],
)
def test_changes_are_refused_by_name(job, prompts, changes, cause):
    job.run_until(3)
    job.ask(prompts)
    with pytest.raises(InputError, match=cause):
        job.run(**changes)
    assert not job.server.requests


def test_the_limit_may_change_and_a_finished_run_asks_nothing(job):
    for limit, asked in ((2, ["a", "b"]), (None, ["c", "d", "e"]), (None, []), (1, [])):
        job.server.requests.clear()
        job.run(limit=limit, concurrency=1)
        assert (contents(job.out), job.server.asked) == (ANSWERED[:limit], asked)
    assert not job.server.requests


def test_data_may_come_through_a_pipe(job):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(job.data.read_bytes())
        job.run(data=f"/dev/fd/{reader}")
    assert contents(job.out) == ANSWERED


def test_no_file_of_the_users_is_overwritten(job):
    before = job.data.read_text()
    for data in (job.data, job.data.parent):
        with pytest.raises(InputError, match="is part of --data"):
            job.run(data=data, out=job.data)
    assert job.data.read_text() == before

    def write_meanwhile(*_):
        job.out.write_text("mine")

    for _ in ("during the run", "before it"):
        with pytest.raises(InputError, match="already exists"):
            job.run(on_row=write_meanwhile)
    assert job.out.read_text() == "mine"

    job.out.unlink()
    job.run()
    job.out.write_text("edited")
    with pytest.raises(InputError, match="has changed since"):
        job.run()
    assert job.out.read_text() == "edited"


def test_an_output_in_the_datas_folder_is_not_read_on_resuming(job):
    job.run(data=job.data.parent, limit=2)
    assert job.run(data=job.data.parent).rows == 5
    assert contents(job.out) == ANSWERED
    with pytest.raises(InputError, match="is part of --data"):
        job.run(data=job.out)


def test_rows_behind_a_slow_one_wait_on_disk(job):
    job.run(limit=1)  # so that imports are not measured
    last_came, rows, size = threading.Event(), 50, 200_000

    def reply(prompt, _):
        job.server.requests.clear()
        if prompt == "slow":
            wait(last_came)
        elif prompt == "last":
            last_came.set()
        return completion("ok")

    job.server.reply = reply
    job.ask(["a", "slow", *["x" * size] * rows, "last"])
    tracemalloc.start()
    try:
        assert job.run(concurrency=2).new_rows == rows + 2
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows * size / 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--out answers.csv", "ends in .jsonl"),
        ("--out in.jsonl/x.jsonl", "cannot write"),
        ("--data nowhere.jsonl", "cannot read"),
        ("--text-column prompt", "no row has a prompt"),
        ("--text-column a --prompt-column b", "one kind of row"),
        ("--top-k 5", "need a --temperature"),
        ("--temperature 1 --top-p 1.5", "at most 1"),
        ("--temperature nan", "finite"),
        ("--concurrency 0", "at least 1"),
        ("--batch-size 4", "--batch-size has no effect with --server"),
        ("--server=", "--server is empty"),
        ("--server no-scheme", "must be an address"),
        ("--server {credentials}", "takes no password"),
    ],
)
def test_bad_input_gets_one_line(job, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(job.out.parent)
    arguments = arguments.format(credentials=job.server.url.replace("//", "//me:sesame@"))
    assert run([*job.arguments, *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "sesame" not in line
    assert os.listdir() == [job.data.name]


def test_a_version_1_journal_resumes(job):
    shutil.copytree(VERSION_1, job.out.parent, dirs_exist_ok=True)
    stored = read_rows(job.out)
    result = job.run()
    assert job.server.asked == ["b"]
    assert read_rows(job.out) == [stored[0], chat("u b", "a re b", row=2), *stored[1:]]
    assert "1 changed: an answer is cut" in str(result)

    job.journal.write_text(json.dumps({"format_version": 99}) + "\n")
    with pytest.raises(InputError, match="a newer release"):
        job.run()
