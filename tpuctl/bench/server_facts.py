"""What a benchmark asks a server besides its load. Each is None if the server does not say."""

import contextlib
import json

from tpuctl.agent.activity import totals
from tpuctl.client import answers
from tpuctl.client.endpoint import Ask
from tpuctl.client.request_form import Prompt, RequestForm
from tpuctl.errors import ServerError


def greedy_answer(ask: Ask, form: RequestForm, prompt: Prompt, tokens: int) -> str | None:
    status, text = ask(form.path(prompt), {**form.body(prompt, tokens), "temperature": 0})
    with contextlib.suppress(ValueError):
        answer = answers.read(text)
        if status == 200 and answer.choice is not None:
            return answer.text
    return None


def prefix_cache_counts(ask: Ask) -> tuple[float, float] | None:
    """Return how many tokens the prefix cache has found, and how many it has looked up."""
    names = ["vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"]
    with contextlib.suppress(ServerError, KeyError):
        found = totals(ask("/metrics", None)[1], names)
        return found[names[0]], found[names[1]]
    return None


def version(ask: Ask) -> str | None:
    with contextlib.suppress(ServerError, ValueError, LookupError, TypeError):
        return str(json.loads(ask("/version", None)[1])["version"])
    return None
