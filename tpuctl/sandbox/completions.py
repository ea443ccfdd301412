"""OpenAI's completion requests and the shapes of their answers."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from tpuctl.engines.base import SANDBOX_CANNOT
from tpuctl.sandbox.model import Model, Sampling

Json = dict[str, Any]
_CONSTRAINTS = ("guided_", "structured_outputs")


class Unsupported(ValueError):
    """vLLM would do this, and the sandbox cannot."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{SANDBOX_CANNOT} {what}. vLLM on a TPU can, with a model that suits it.")


def require_plain_text(body: Json) -> None:
    """Raise if a request asks for more than text, since prose and a 200 would mislead its client."""
    is_offered = (body.get("tools") or body.get("functions")) and body.get("tool_choice") != "none"
    if is_offered or body.get("tool_choice") not in (None, "none", "auto"):
        raise Unsupported("call tools")
    form = body.get("response_format")
    if (form and form != {"type": "text"}) or any(body[key] for key in body if key.startswith(_CONSTRAINTS)):
        raise Unsupported("keep to JSON or a schema")
    # `logprobs: 0` asks for those of the chosen tokens.
    if any(body.get(key) is not None and body[key] is not False for key in ("logprobs", "prompt_logprobs")):
        raise Unsupported("give log-probabilities")
    if asked := [key for key in ("echo", "logit_bias", "audio") if body.get(key)]:
        raise Unsupported(f"honour `{asked[0]}`")
    if body.get("modalities") not in (None, ["text"]):
        raise Unsupported("answer with anything but text")
    if body.get("n") not in (None, 1) or (isinstance(body.get("prompt"), list) and len(body["prompt"]) > 1):
        raise Unsupported("give several answers at once, or take a prompt of token ids")
    messages = body.get("messages")
    contents = (
        [one.get("content") for one in messages if isinstance(one, dict)]
        if isinstance(messages, list)
        else []
    )
    parts = [part for content in contents if isinstance(content, list) for part in content]
    if any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts):
        raise Unsupported("read images, audio or files")


class _TextPart(BaseModel):
    text: str


class _Message(BaseModel):
    role: str
    content: str | list[_TextPart] | None = None

    def as_text(self) -> dict[str, str]:
        parts = (
            [part.text for part in self.content] if isinstance(self.content, list) else [self.content or ""]
        )
        return {"role": self.role, "content": "\n".join(parts)}


class Request(BaseModel):
    model: str | None = None
    prompt: str | tuple[str] = ""
    messages: list[_Message] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    ignore_eos: bool = False


class Completion:
    """One request being answered. Raises ValueError for one that cannot be."""

    def __init__(self, model: Model, name: str, context: int, request: Request, chat: bool) -> None:
        self._model = model
        self._chat = chat
        if not chat:
            text = request.prompt if isinstance(request.prompt, str) else request.prompt[0]
        elif request.messages:
            text = model.chat_prompt([message.as_text() for message in request.messages])
        else:
            text = ""
        self.prompt = model.encode(text)
        if not self.prompt:
            raise ValueError("The prompt is empty.")
        room = context - len(self.prompt)
        wanted = request.max_completion_tokens or request.max_tokens or (room if chat else 16)
        if not 0 < wanted <= room:
            raise ValueError(
                f"This model's maximum context length is {context} tokens, and the request needs more."
            )
        # So small a model rambles at the usual default of 1.
        temperature = 0.3 if request.temperature is None else request.temperature
        self._sampling = Sampling(wanted, temperature, request.top_p or 1, request.ignore_eos)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        self._stops = [stop for stop in stops if stop]
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self.generated = 0
        self.finish_reason = "stop"

    def pieces(self) -> Iterator[str]:
        held = ""  # may be the start of a stop string
        for text in self._model.generate(self.prompt, self._sampling):
            self.generated += 1
            held += text
            if cuts := [held.index(stop) for stop in self._stops if stop in held]:
                yield held[: min(cuts)]
                return
            safe = max(len(held) - max(map(len, self._stops), default=1) + 1, 0)
            yield held[:safe]
            held = held[safe:]
        if self.generated >= self._sampling.max_tokens:
            self.finish_reason = "length"
        if held:
            yield held

    def usage(self) -> Json:
        total = len(self.prompt) + self.generated
        return {"prompt_tokens": len(self.prompt), "completion_tokens": self.generated, "total_tokens": total}

    def whole(self, text: str) -> Json:
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return {**self._document("chat.completion", content, self.finish_reason), "usage": self.usage()}

    def chunk(self, text: str, last: bool = False) -> Json:
        delta = {"content": text}
        if self.generated <= 1 and not last:
            delta["role"] = "assistant"
        content = {"delta": delta} if self._chat else {"text": text}
        return self._document("chat.completion.chunk", content, self.finish_reason if last else None)

    def _document(self, chat_kind: str, content: Json, finish_reason: str | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "object": chat_kind if self._chat else "text_completion", "choices": [choice]}
