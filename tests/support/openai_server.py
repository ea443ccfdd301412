"""An OpenAI-compatible server that answers as a test tells it to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class OpenAiServer:
    def __init__(self):
        self.posts = []  # (path, body, headers)
        self.owner = "someone"
        self.word = " la"
        self.refuse = lambda path, body: None  # may give a status
        self.usage = True
        self.ending = ["[DONE]"]
        self.first_token_after = 0
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                listed = {"data": [{"id": "m", "owned_by": owner.owner, "max_model_len": 2000}]}
                self.reply(*((200, listed) if self.path == "/v1/models" else (404, {})))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                owner.posts.append((self.path, body, dict(self.headers)))
                chat = "messages" in body
                if status := owner.refuse(self.path, body):
                    self.reply(status, {"error": f"<b>no</b> {self.headers.get('Authorization')}"})
                elif not body.get("stream"):
                    text = owner.word * body["max_tokens"]
                    self.reply(200, {"choices": [{"message": {"content": text}} if chat else {"text": text}]})
                else:
                    self.stream(body, {"delta": {"content": owner.word}} if chat else {"text": owner.word})

            def stream(self, body, choice):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b": a comment\r\n\r\n")
                time.sleep(owner.first_token_after)
                chunks = [{"choices": [choice]}] * body["max_tokens"]
                counts = {"prompt_tokens": 10, "completion_tokens": body["max_tokens"]}
                chunks += [{"choices": [], "usage": counts}] if owner.usage else []
                for data in [*map(json.dumps, chunks), *owner.ending]:
                    self.wfile.write(f"data: {data}\r\n\r\n".encode())

            def reply(self, status, document):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(256)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def streamed(self):
        return [body for _, body, _ in self.posts if body.get("stream")]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
