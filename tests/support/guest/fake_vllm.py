#!/usr/bin/env python3
"""A `vllm` that starts at once, shows what it was given, and fails as told."""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

METRICS = dict.fromkeys(
    ["num_requests_running", "num_requests_waiting", "prompt_tokens_total", "generation_tokens_total"], 0
)
POOLING = {
    "embed": ("/v1/embeddings", {"data": [{"embedding": [0.6, 0.8]}]}),
    "classify": ("/classify", {"data": [{"probs": [0.1, 0.2, 0.7]}]}),
}
ADAPTERS = dict(word.split("=", 1) for word in sys.argv if "--lora-modules" in sys.argv and "=/" in word)


def option(name):
    return sys.argv[len(sys.argv) - sys.argv[::-1].index(name)]


def model():
    """Started without `serve`, it is vLLM's api_server module, which has no use for a bare path."""
    if "--model" in sys.argv and "--deaf" not in sys.argv:
        return option("--model")
    return sys.argv[2] if sys.argv[1] == "serve" else "Qwen/Qwen3-0.6B"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/exit":
            print("(APIServer pid=1) ERROR 01-02 03:04:05 [llm.py:6] EngineDeadError: see above", flush=True)
            os._exit(0)  # as vLLM does when its engine dies
        if self.path == "/metrics" and "--no-metrics" not in sys.argv:
            self.answer(200, "".join(f'vllm:{name}{{model_name="m"}} {n}\n' for name, n in METRICS.items()))
            return
        facts = {"argv": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid(), "python": sys.prefix}
        weights = sorted(os.listdir(model())) if os.path.isdir(model()) else None
        if "--no-model-list" not in sys.argv:
            facts["data"] = [{"id": option("--served-model-name"), "root": model()}]
        self.answer(200, json.dumps({**facts, "weights": weights, "adapters": ADAPTERS, "cwd": os.listdir()}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        METRICS["generation_tokens_total"] += 1
        while "wait_for" in request and not os.path.exists(request["wait_for"]):
            open(request["wait_for"] + ".waiting", "w").close()
            time.sleep(0.05)
        if self.path.endswith("_lora_adapter") and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            ADAPTERS.pop(request["lora_name"], None)
            ADAPTERS.update({request["lora_name"]: request["lora_path"]} if "lora_path" in request else {})
            self.answer(200, "Success")
        elif "--fail-requests" in sys.argv:
            self.answer(500, "the engine is unwell")
        elif "--convert" in sys.argv:
            route, reply = POOLING[option("--convert")]
            self.answer(*((200, json.dumps(reply)) if self.path == route else (404, "Not Found")))
        elif self.path == "/v1/chat/completions":
            self.answer(400, "default chat template is no longer allowed")
        else:
            chunk = json.dumps({"choices": [{"text": " \x1b[2Jcontinued [bold]"}]})
            self.answer(200, f"data: {chunk}\n\ndata: [DONE]\n\n" if request.get("stream") else chunk)

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


def bench():
    key_is_set = os.environ.get("OPENAI_API_KEY") == os.environ.get("VLLM_API_KEY")
    if os.environ["JAX_PLATFORMS"] != "cpu" or not key_is_set or not os.listdir(option("--tokenizer")):
        sys.exit("it was not set up as vLLM's own needs it")
    result = {"duration": 2, "errors": ["", "Bad Request"], "ttfts": [0.5, 0], "itls": [[0.1, 0.3], []]}
    with open(os.path.join(option("--result-dir"), option("--result-filename")), "w") as file:
        json.dump({**result, "input_lens": [7, 7], "output_lens": [3, 0]}, file)


def main():
    if sys.argv[1] == "bench":
        bench()
        return
    if unknown := [word for word in sys.argv if word.startswith(("--unknown", "--tpuctl"))]:
        print(f"vllm: error: unrecognized arguments: {' '.join(unknown)}")
        sys.exit(2)
    if "FAKE_LOG" in os.environ:
        print(os.environ["FAKE_LOG"])
        sys.exit(1)
    print(f"non-default args: token={os.environ.get('HF_TOKEN')} \x1b]0;title\x07[/red]")
    print("Loading weights from disk")
    os.makedirs(os.environ["VLLM_XLA_CACHE_PATH"], exist_ok=True)
    with open(os.path.join(os.environ["VLLM_XLA_CACHE_PATH"], "starts"), "a") as cache:
        cache.write("start\n")
    if "--stray" in sys.argv:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", "stray-engine"])
    if "--crash" in sys.argv:
        print("ValueError: the real cause")
        sys.exit(int(option("--crash")))
    print("Init model | hbm=[(1.5, 30.75), (1.5, 30.75)]GiB")
    print("Precompile backbone")
    while "--wait-for" in sys.argv and not os.path.exists(option("--wait-for")):
        time.sleep(0.05)
    server = ThreadingHTTPServer((option("--host"), int(option("--port"))), Handler)
    print("Application startup complete.")
    server.serve_forever()


if __name__ == "__main__":
    main()
