"""Compares a drafter's greedy acceptance length in llama-server with `eval`'s, on the same prompts.

python benchmarks/llama_server.py --llama-cpp FOLDER --drafter DRAFTER --data PROMPTS

It converts and serves by the model card's commands, and exits with 1 if the two are over 3% apart.
"""

import argparse
import contextlib
import itertools
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx2
from transformers.utils import cached_file

from dflash_reference import InputError, export
from dflash_reference._commands.evaluate import EvalConfig
from dflash_reference._data.sources import HELD_OUT, open_source
from dflash_reference._decoding.compare import run_trials, summarize
from dflash_reference._decoding.speculator import load_speculators

TOLERANCE = 0.03
SERVER = "build/bin/llama-server"
_FLOAT32_CACHES = "-ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --flash-attn off"


def card_commands(llama_cpp: Path, drafter: Path, target: Path) -> list[list[str]]:
    """Read the llama.cpp commands in a drafter's model card, with the paths filled in."""
    section = (drafter / "README.md").read_text().partition("### llama.cpp\n")[2]
    if not (block := re.search("```sh\n(.*?)\n```", section, re.DOTALL)):
        raise InputError(f"llama.cpp cannot serve this drafter. {section.split(chr(10))[1]}")
    paths = {
        "python": sys.executable,
        "/path/to/llama.cpp/convert_hf_to_gguf.py": llama_cpp / "convert_hf_to_gguf.py",
        "/path/to/target": target,
        "llama-server": llama_cpp / SERVER,
    }
    lines = map(shlex.split, block[1].splitlines())
    return [[str(paths.get(word, word)) for word in line] for line in lines]


def convert(command: list[str], folder: Path, float32: bool) -> None:
    command = command + (["--outtype", "f32"] if float32 else [])
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the converter failed:\n{result.stderr[-2000:]}")


@contextlib.contextmanager
def serve(command: list[str], folder: Path, float32: bool) -> Iterator[httpx2.Client]:
    """Run llama-server in `folder`, which gets its `server.log`, and yield a client of it."""
    with tempfile.TemporaryDirectory() as short, (folder / "server.log").open("w") as log:
        socket = f"{short}/server.sock"
        flags = ["--host", socket, "--metrics", *(_FLOAT32_CACHES.split() if float32 else [])]
        transport = httpx2.HTTPTransport(uds=socket)
        with (
            httpx2.Client(transport=transport, base_url="http://localhost", timeout=None) as client,
            subprocess.Popen(command + flags, cwd=folder, stdout=log, stderr=log) as server,
        ):
            try:
                while not _is_ready(client):
                    if server.poll() is not None:
                        ending = Path(log.name).read_text(errors="replace")[-4000:]
                        raise RuntimeError(f"llama-server did not start:\n{ending}")
                    time.sleep(0.05)
                yield client
            finally:
                server.terminate()


def _is_ready(client: httpx2.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx2.TransportError:
        return False


def complete(client: httpx2.Client, prompt: list[int], max_new_tokens: int) -> list[int]:
    request = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0}
    request |= {"cache_prompt": False, "return_tokens": True}
    return client.post("/completion", json=request).raise_for_status().json()["tokens"]


def _counters(client: httpx2.Client) -> tuple[int, int]:
    """Return the passes that verified drafts so far, and the drafts that they accepted."""
    found = dict(re.findall(r"spec_decode_num_(\w+)_total (\S+)", client.get("/metrics").text))
    return int(float(found["drafts"])), int(float(found["accepted_tokens"]))


def measure(
    client: httpx2.Client, prompts: Sequence[list[int]], max_new_tokens: int
) -> tuple[list[list[int]], float, float]:
    """Return the answers, and the acceptance length as `eval` and as the server define it.

    The server skips a pass that had no room for a draft, and counts what follows a stop token.
    """
    answers, undrafted = [], 0
    for prompt in prompts:
        before = sum(_counters(client))
        answers.append(complete(client, prompt, max_new_tokens))
        counted = sum(_counters(client)) - before
        undrafted += max(len(answers[-1]) - 1 - counted, 0)
    passes, accepted = _counters(client)
    if not passes:  # it serves on, if it cannot use the drafter
        raise RuntimeError("llama-server verified no draft")
    after_prefill = sum(len(answer) - 1 for answer in answers)
    return answers, after_prefill / (passes + undrafted), 1 + accepted / passes


def compare(config: EvalConfig, llama_cpp: Path, float32: bool) -> float:
    """Print both sides' figures, and return the server's relative difference."""
    source = open_source(config, config.data, HELD_OUT)
    rows = list(itertools.islice(source.read(need_answers=False), config.limit))
    (speculator,), _ = load_speculators(config, rows)
    target = Path(cached_file(speculator.target.info.name, "config.json")).parent
    with tempfile.TemporaryDirectory() as scratch:
        folder = export(config.drafter, Path(scratch, "drafter"), target=target)
        *conversions, server = card_commands(llama_cpp, folder, target)
        for command in conversions:
            convert(command, folder, float32)
        (trials,) = run_trials([speculator], rows, config.max_new_tokens, False, None)
        with serve(server, folder, float32) as client:
            prompts = [trial.answer.prompt for trial in trials]
            answers, length, logged = measure(client, prompts, config.max_new_tokens)
    ours = summarize(speculator, trials).acceptance_length
    equal = sum(each == trial.answer.tokens for each, trial in zip(answers, trials, strict=True))
    print(f"eval           {ours:.3f}")
    print(f"llama-server   {length:.3f}  ({length / ours - 1:+.2%}; {logged:.3f} by its own count)")
    print(f"equal answers  {equal} of {len(trials)}")
    return length / ours - 1


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--llama-cpp", type=Path, required=True, help=f"its source, with {SERVER}")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--target", help="default: the drafter's own")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--float32", action="store_true", help="on both sides, for equal answers")
    flags = vars(parser.parse_args(arguments))
    llama_cpp, float32 = flags.pop("llama_cpp").resolve(), flags.pop("float32")
    if not (llama_cpp / SERVER).exists():
        parser.error(f"{llama_cpp} has no {SERVER}: make test-peers builds one")
    try:
        config = EvalConfig(**flags, dtype="float32" if float32 else None)
        return int(abs(compare(config, llama_cpp, float32)) > TOLERANCE)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
