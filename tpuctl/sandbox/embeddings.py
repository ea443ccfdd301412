"""OpenAI's request for embeddings, and its answer."""

import base64
import secrets
import time
from typing import Any, Literal

from pydantic import BaseModel, StrictInt

from tpuctl.sandbox.embedder import Embedder

_MOST_INPUTS = 2048


class Request(BaseModel):
    model: str | None = None
    input: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def answer(model: Embedder, name: str, context: int, request: Request) -> dict[str, Any]:
    """Raises ValueError for a request that cannot be answered."""
    given: Any = request.input
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    inputs = [given] if is_one else given
    if request.dimensions:
        raise ValueError("The sandbox's model cannot shorten its vectors. Leave out `dimensions`.")
    if not 0 < len(inputs) <= _MOST_INPUTS:
        raise ValueError(f"Give between 1 and {_MOST_INPUTS} inputs.")
    texts = [model.encode(one) if isinstance(one, str) else one for one in inputs]
    if not all(0 < len(tokens) <= context for tokens in texts):
        raise ValueError(
            f"This model's maximum context length is {context} tokens, and an input is empty or longer."
        )
    vectors = [model.embed(tokens) for tokens in texts]
    is_packed = request.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if is_packed
            else vector.tolist(),
        }
        for index, vector in enumerate(vectors)
    ]
    count = sum(map(len, texts))
    usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
    head = {"id": f"embd-{secrets.token_hex(12)}", "object": "list", "created": int(time.time())}
    return {**head, "model": name, "data": data, "usage": usage}
