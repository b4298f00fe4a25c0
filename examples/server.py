"""An embedding server: a pool of threads shares one compiled transformers model.

A second model loads in bfloat16 while the first one serves, and then answers at /second.

With --stock, every request that arrives during a compile compiles the model again. A burst uses up
Dynamo's recompile limit, and from then on texts that need a new graph get status 500. Requests that
arrive while the second model loads run with bfloat16 as the default dtype, and compile again too.

    python server.py distilbert/distilgpt2 --second openai-community/gpt2
    curl --parallel --parallel-immediate --data "Hello there" "http://127.0.0.1:8000/?[1-12]"
    curl --data "Hello there" http://127.0.0.1:8000/second
"""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModel, AutoTokenizer

import torch_threadsafe_compile

LENGTHS = (32, 128, 512)  # texts are padded to one of these, and each compiles on its first use
Embed = Callable[[str], list[float]]


def load(name: str, dtype: torch.dtype, backend: str) -> Embed:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=dtype)
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)

    @torch.no_grad()
    def embed(text: str) -> list[float]:
        tokens = tokenizer.encode(text)[: LENGTHS[-1]]
        padding = [0] * min(length - len(tokens) for length in LENGTHS if length >= len(tokens))
        mask = torch.tensor([[1] * len(tokens) + padding])
        output = compiled(torch.tensor([tokens + padding]), attention_mask=mask, use_cache=False)
        return output.last_hidden_state[0, : len(tokens)].mean(0).tolist()

    return embed


def serve(first: Embed, second: Future[Embed], port: int, pool: ThreadPoolExecutor) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not text.strip():
                return self.reply(400, error="send the text as the body")
            if self.path.startswith("/second") and not second.done():
                return self.reply(503, error="the second model is still loading")
            try:
                embed = second.result() if self.path.startswith("/second") else first
                embedding = pool.submit(embed, text.decode(errors="replace")).result()
            except Exception as error:
                return self.reply(500, error=f"{type(error).__name__}: {error}")
            return self.reply(200, embedding=embedding)

        def reply(self, status: int, **fields: object) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(fields).encode() + b"\n")

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a model's embeddings on this machine.")
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--second", help="the model for /second (default: the same one)")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=12)
    parser.add_argument("--backend", default="inductor", help="aot_eager needs no C++ compiler")
    parser.add_argument("--stock", action="store_true", help="leave torch unpatched")
    options = parser.parse_args()
    if not options.stock:
        torch_threadsafe_compile.enable()
    first = load(options.model, torch.float32, options.backend)
    with ThreadPoolExecutor(options.threads) as pool, ThreadPoolExecutor(1) as loader:
        name = options.second or options.model
        serve(first, loader.submit(load, name, torch.bfloat16, options.backend), options.port, pool)


if __name__ == "__main__":
    main()
