"""An embedding server: a pool of threads shares one compiled transformers model.

With --stock, every request that arrives during a compile compiles the model again. A burst uses up
Dynamo's recompile limit, and from then on texts that need a new graph get status 500.

    python server.py distilbert/distilgpt2
    curl --parallel --parallel-immediate --data "Hello there" "http://127.0.0.1:8000/?[1-12]"
"""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModel, AutoTokenizer

import torch_threadsafe_compile

LENGTHS = (32, 128, 512)  # texts are padded to one of these, and each compiles on its first use


def load(name: str, backend: str) -> Callable[[str], list[float]]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)

    @torch.no_grad()
    def embed(text: str) -> list[float]:
        tokens = tokenizer.encode(text)[: LENGTHS[-1]]
        padding = [0] * min(length - len(tokens) for length in LENGTHS if length >= len(tokens))
        mask = torch.tensor([[1] * len(tokens) + padding])
        output = compiled(torch.tensor([tokens + padding]), attention_mask=mask, use_cache=False)
        return output.last_hidden_state[0, : len(tokens)].mean(0).tolist()

    return embed


def serve(embed: Callable[[str], list[float]], port: int, pool: ThreadPoolExecutor) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not text.strip():
                return self.reply(400, error="send the text as the body")
            try:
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
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=12)
    parser.add_argument("--backend", default="inductor", help="aot_eager needs no C++ compiler")
    parser.add_argument("--stock", action="store_true", help="leave torch unpatched")
    options = parser.parse_args()
    if not options.stock:
        torch_threadsafe_compile.enable()
    with ThreadPoolExecutor(options.threads) as pool:
        serve(load(options.model, options.backend), options.port, pool)


if __name__ == "__main__":
    main()
