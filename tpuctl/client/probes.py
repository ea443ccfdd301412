"""The checks of `smoke`, which use an endpoint as a client would."""

import functools
import json
import math
from collections.abc import Callable

from tpuctl import masking
from tpuctl.client import answers, stream
from tpuctl.client.answers import Answer, Json
from tpuctl.client.endpoint import Http, NoAnswerError
from tpuctl.engines.base import COMPLETIONS, NO_SUCH_ROUTE
from tpuctl.engines.registry import engine_of
from tpuctl.errors import CheckFailedError
from tpuctl.recipe.serve import Server

NAMES = ("Health", "Model list", "Completion", "Chat", "Streaming")
_QUESTION = "What is the capital of France?"
_SAMPLING = {"max_tokens": 16, "temperature": 0}


class NotOffered(Exception):
    """The check is skipped, since the model or its server is not expected to offer the feature."""


class Probes:
    def __init__(self, http: Http, server: Server, behind_a_gateway: bool) -> None:
        self._behind_a_gateway = behind_a_gateway
        self._http = http
        self._server = server
        self._engine = engine_of(server)
        self._model = server.served_name
        self._prompt = {"model": self._model, "prompt": "The capital of France is", **_SAMPLING}

    def all(self) -> dict[str, Callable[[], str]]:
        """Return the checks by name. Each returns a few words on what it found."""
        checks = (self._health, self._models, self.completion, self._chat, self._streaming)
        return dict(zip(NAMES, checks, strict=True))

    def _health(self) -> str:
        self._text("/health" if self._behind_a_gateway else self._server.health or "/health", None)
        return "200"

    def _models(self) -> str:
        text = self._text("/v1/models", None)
        listed = answers.listed_models(text)
        if listed is None:
            raise _wrong_form(text)
        if self._model not in listed:
            raise CheckFailedError(f"/v1/models lists {list(listed)}, and not {self._model}.")
        return self._model

    def completion(self) -> str:
        if COMPLETIONS not in self._engine.routes:
            raise NotOffered(f"{self._server.engine} has no {COMPLETIONS}")
        if self._pooling:
            return self._pooling
        return quote(read_answer(self._text("/v1/completions", self._prompt), "text").text)

    @functools.cached_property
    def _pooling(self) -> str | None:
        """Describe the answer of an embedding, reranking or classifying model. None if it generates text."""
        proofs = self._engine.proofs(self._server)
        if len(proofs) <= 1:
            return None
        for proof in proofs:
            status, text = self._http.ask(proof.path, proof.body)
            if status in NO_SUCH_ROUTE:
                continue
            if proof.path == COMPLETIONS:
                return None
            if status != 200:
                raise CheckFailedError(f"{proof.path} answered {status}: {text[:300]}")
            return f"{proof.path}: {_numbers_in(text, proof.answer_key)}"
        return None

    def _require_text_generation(self) -> None:
        if self._pooling:
            raise NotOffered("the model generates no text")

    def _chat(self) -> str:
        self._require_text_generation()
        body = {"model": self._model, "messages": [{"role": "user", "content": _QUESTION}], **_SAMPLING}
        answer = read_answer(self._text("/v1/chat/completions", body), "message")
        return quote(answer.text or answer.reasoning)  # a reasoning model may spend all its tokens thinking

    def _streaming(self) -> str:
        if not self._engine.streams:
            raise NotOffered(f"{self._server.engine} does not stream")
        self._require_text_generation()
        try:
            status, body = self._http.ask("/v1/completions", {**self._prompt, "stream": True})
        except NoAnswerError as error:
            raise CheckFailedError(f"The stream broke off ({error.reason}).") from None
        self._skip_if_missing_route("/v1/completions", status)
        events = list(stream.events([body.encode()]))
        if events[-1:] != [stream.DONE]:
            raise CheckFailedError(f"The answer is no whole stream: {status} {body[-300:]}")
        chunks = [read_answer(event.decode(), "text", is_chunk=True) for event in events[:-1]]
        return f"{quote(''.join(chunk.text for chunk in chunks))} in {len(chunks)} chunks"

    def _text(self, path: str, body: Json | None) -> str:
        status, text = self._http.ask(path, body)
        if status != 200 and answers.lacks_chat_template(text):
            raise NotOffered("the model has no chat template")
        self._skip_if_missing_route(path, status)
        if status != 200:
            raise CheckFailedError(f"{path} answered {status}: {text[:300]}")
        return text

    def _skip_if_missing_route(self, path: str, status: int) -> None:
        """Skip a check whose route an unknown kind of server lacks. Only its health is required."""
        is_missing = status in (404, 405, 501) and path.startswith("/v1/")
        if is_missing and not self._engine.proofs(self._server):
            raise NotOffered(f"the server has no {path}")


def read_answer(text: str, key: str, is_chunk: bool = False) -> Answer:
    """Parse an answer, whose choice must have this key. Only a chunk may have no choice."""
    try:
        answer = answers.read(text)
    except ValueError:
        raise _wrong_form(text) from None
    is_complete = is_chunk if answer.choice is None else key in answer.choice
    if answer.error or not is_complete:
        raise _wrong_form(text)
    return answer


def _wrong_form(text: str) -> CheckFailedError:
    return CheckFailedError(f"The answer does not have OpenAI's form: {text[:300]}")


def _numbers_in(text: str, key: str) -> str:
    """Describe the first vector or score of a pooling model's answer, which must be real numbers."""
    try:
        first = dict(json.loads(text)[key][0])
    except (ValueError, LookupError, TypeError):
        raise _wrong_form(text) from None
    names = [name for name in ("embedding", "relevance_score", "probs", "data") if name in first]
    values = first[names[0]] if names else []
    while isinstance(values, list) and values and isinstance(values[0], list):  # one vector for each token
        values = values[0]
    numbers = values if isinstance(values, list) else [values]
    if not (numbers and all(isinstance(number, int | float) and math.isfinite(number) for number in numbers)):
        raise CheckFailedError(f"The answer has no finite numbers: {text[:300]}")
    return f"{len(numbers)} numbers" if len(numbers) > 1 else f"a score of {numbers[0]:.3g}"


def quote(text: str) -> str:
    """Quote the start of an answer, which must not be blank."""
    if not text.strip():
        raise CheckFailedError("The answer has no text.")
    return json.dumps(masking.masked(text)[:60], ensure_ascii=False)
