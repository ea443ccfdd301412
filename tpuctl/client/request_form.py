"""Finding out which form of completion request a server takes."""

import json
from dataclasses import dataclass, replace

from tpuctl.client import answers
from tpuctl.client.answers import Json
from tpuctl.client.endpoint import Ask
from tpuctl.errors import AccessError, ServerError, UsageError

SANDBOX_OWNER = "tpuctl-sandbox"
_OWNERS_WITH_CACHE_SALT = ("vllm", "sglang", SANDBOX_OWNER)  # as `owned_by` names them
_WRONG_FORM_STATUSES = (400, 404, 405, 422, 501)


@dataclass(frozen=True)
class Chat:
    """A conversation to be answered. It is kept as JSON, which is small and can be a key."""

    written: str

    @classmethod
    def of(cls, messages: list[Json]) -> "Chat":
        return cls(json.dumps(messages))

    @property
    def messages(self) -> list[Json]:
        return list(json.loads(self.written))

    @property
    def text(self) -> str:
        """What its messages say, without images and the like."""
        contents = [message.get("content") for message in self.messages]
        parts = [part for one in contents for part in (one if isinstance(one, list) else [{"text": one}])]
        return "\n".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))

    def __str__(self) -> str:
        return self.written


Prompt = str | Chat


def text_of(prompt: Prompt) -> str:
    return prompt.text if isinstance(prompt, Chat) else prompt


def starting_with(start: str, prompt: Prompt) -> Prompt:
    if not (start and isinstance(prompt, Chat)):
        return f"{start}{prompt}" if start else prompt
    first, *rest = prompt.messages
    content = first.get("content") or ""
    longer = [{"type": "text", "text": start}, *content] if isinstance(content, list) else f"{start}{content}"
    return Chat.of([{**first, "content": longer}, *rest])


@dataclass(frozen=True)
class RequestForm:
    """The route and the optional fields that a server accepts for a model."""

    model: str
    chat: bool = False  # it has no /v1/completions
    fixed_length: bool = True  # it takes `ignore_eos`
    salted: bool = True  # it takes `cache_salt`
    context: int | None = None
    sandbox: bool = False

    def path(self, prompt: Prompt) -> str:
        return "/v1/chat/completions" if self.chat or isinstance(prompt, Chat) else "/v1/completions"

    def body(self, prompt: Prompt, tokens: int, ignore_eos: bool = False, salt: str | None = None) -> Json:
        """Build a request, without the optional fields that the server refuses."""
        text: Json = {"prompt": prompt}
        if isinstance(prompt, Chat):
            text = {"messages": prompt.messages}
        elif self.chat:
            text = {"messages": [{"role": "user", "content": prompt}]}
        body: Json = {"model": self.model, **text, "max_tokens": tokens}
        if ignore_eos and self.fixed_length:
            body["ignore_eos"] = True
        if salt and self.salted:
            body["cache_salt"] = salt
        return body


def detect(ask: Ask, model: str | None) -> RequestForm:
    """Return the first form that the server accepts, trying one-token requests from the fullest down."""
    status, text = ask("/v1/models", None)
    listed = answers.listed_models(text) or {}
    if status in (401, 403):
        raise AccessError(
            f"The server answered {status}.", "Export its key: VLLM_API_KEY, or OPENAI_API_KEY for --url."
        )
    if not model and len(listed) != 1:
        raise UsageError(
            f"The server lists {len(listed)} models.",
            f"Name one with --model. {', '.join(listed)[:300]}".strip(),
        )
    model = model or next(iter(listed))
    entry = listed.get(model, {})
    context = entry.get("max_model_len")
    owner = entry.get("owned_by")
    context = context if isinstance(context, int) else None
    full = RequestForm(
        model, salted=owner in _OWNERS_WITH_CACHE_SALT, sandbox=owner == SANDBOX_OWNER, context=context
    )
    plain = replace(full, fixed_length=False, salted=False)
    refusals = []
    for form in (full, plain, replace(full, chat=True), replace(plain, chat=True)):
        status, text = ask(form.path("Hello"), form.body("Hello", 1, ignore_eos=True, salt="tpuctl"))
        if status == 200:
            return form
        refusals.append(f"{status}: {text[:300]}")
        if status not in _WRONG_FORM_STATUSES:  # the caller's own requests will report this failure
            return full
    raise ServerError(f"The server refuses a first request with {refusals[0]}", "Check --url and --model.")
