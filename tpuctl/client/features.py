"""The checks of `smoke` for what a recipe turns on: tool calls, reasoning, images and adapters."""

import base64
import functools
import json
import struct
import zlib
from collections.abc import Callable

from tpuctl.client import answers
from tpuctl.client.answers import Answer, Json
from tpuctl.client.endpoint import Http
from tpuctl.client.probes import NotOffered, Probes, quote, read_answer
from tpuctl.engines.base import CHAT, SANDBOX_CANNOT
from tpuctl.errors import CheckFailedError
from tpuctl.preflight import parsers
from tpuctl.preflight.memory import context_length
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.support import modalities_taken
from tpuctl.recipe.serve import Server

_FUNCTION = "get_weather"
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": _FUNCTION, "description": "The weather in a city now.", "parameters": _CITY}
_CALL_MARKUP = ("tool_call", "TOOL_CALL", "python_tag", f'"{_FUNCTION}"', f"{_FUNCTION}(", f"={_FUNCTION}")
_MOST_TOKENS = 1024  # a model may reason before it calls
_CHECK_THE_PARSER = "`tpuctl init MODEL -o -` shows the parsers of a model's family."


def names(server: Server, facts: ModelFacts | None) -> list[str]:
    """Return the checks that this server's flags, adapters and model call for."""
    if not server.kind.is_vllm:
        return []
    is_on = {
        "Tool call": server.args.get(parsers.AUTO_CHOICE),
        "Reasoning": server.args.get(parsers.REASONING),
        "Image": "image" in modalities_taken(server.args, facts),
    }
    return [name for name in is_on if is_on[name]] + [f"Adapter {name}" for name in server.adapter_names]


class Features:
    def __init__(self, http: Http, server: Server, is_a_stand_in: bool) -> None:
        self._http = http
        self._server = server
        self._is_a_stand_in = is_a_stand_in

    def all(self) -> dict[str, Callable[[], str]]:
        """Return every check that `names` may ask for."""
        adapters = {
            f"Adapter {name}": functools.partial(self._adapter, name) for name in self._server.adapter_names
        }
        return {"Tool call": self._tool_call, "Reasoning": self._reasoning, "Image": self._image, **adapters}

    def _adapter(self, name: str) -> str:
        return Probes(self._http, self._server.model_copy(update={"name": name}), False).completion()

    def _tool_call(self) -> str:
        tools = [{"type": "function", "function": _TOOL}]
        answer = self._chat("What is the weather in Paris now? Use the tool.", tools=tools)
        calls = (answer.choice or {})["message"].get("tool_calls")
        if not calls and any(mark in answer.text for mark in _CALL_MARKUP):
            raise CheckFailedError(
                f"The model called a tool, and --{parsers.TOOLS} left that as text: {quote(answer.text)}",
                _CHECK_THE_PARSER,
            )
        if not calls:
            raise NotOffered("the server takes tools, and the model chose to call none")
        try:
            function = calls[0]["function"]
            is_right = function["name"] == _FUNCTION and isinstance(json.loads(function["arguments"]), dict)
        except (ValueError, LookupError, TypeError):
            is_right = False
        if not is_right:
            raise CheckFailedError(
                f"The tool call is malformed: {quote(json.dumps(calls))}", _CHECK_THE_PARSER
            )
        return f"{_FUNCTION}({quote(function['arguments'])})"

    def _reasoning(self) -> str:
        if self._is_a_stand_in:
            raise NotOffered("the sandbox's model does not reason")
        answer = self._chat("Which is greater, 9.11 or 9.8?")
        if "<think>" in answer.text or "</think>" in answer.text:
            raise CheckFailedError(
                f"--{parsers.REASONING} left the reasoning in the answer: {quote(answer.text)}",
                _CHECK_THE_PARSER,
            )
        if not answer.reasoning.strip():
            raise NotOffered("the model did not reason. Some do only when a request asks")
        if not answer.text.strip() and (answer.choice or {}).get("finish_reason") == "stop":
            raise CheckFailedError(
                f"--{parsers.REASONING} took the whole answer for reasoning.",
                "Remove the flag if the model does not reason.",
            )
        return quote(answer.reasoning)

    def _image(self) -> str:
        image = {"url": f"data:image/png;base64,{base64.b64encode(_red_square()).decode()}"}
        content = [
            {"type": "image_url", "image_url": image},
            {"type": "text", "text": "What colour is this?"},
        ]
        answer = self._chat(content, max_tokens=16)
        return quote(answer.text or answer.reasoning)

    def _chat(self, content: object, **more: object) -> Answer:
        context = context_length(self._server.args)
        body: Json = {
            "model": self._server.served_name,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": min(_MOST_TOKENS, context // 4) if context else _MOST_TOKENS // 2,
            **more,
        }
        status, text = self._http.ask(CHAT, body)
        if status == 400 and self._is_a_stand_in and SANDBOX_CANNOT in text:
            raise NotOffered("the sandbox cannot do this")
        if status == 404 or (status != 200 and answers.lacks_chat_template(text)):
            raise NotOffered("the model does not chat")
        if status != 200:
            raise CheckFailedError(f"{CHAT} answered {status}: {text[:300]}")
        return read_answer(text, "message")


def _red_square(side: int = 64) -> bytes:
    """Return a PNG."""
    header = struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)  # 8 bits for each of red, green and blue
    pixels = zlib.compress((b"\0" + b"\xff\0\0" * side) * side)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
