"""The sandbox's embedding model: BERT with mean pooling, in NumPy."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Floats = NDArray[np.float32]


class Embedder:
    def __init__(self, folder: Path) -> None:
        self._config = json.loads((folder / "config.json").read_bytes())
        self._weights = load_file(folder / "model.safetensors")
        tokenizer = {
            **json.loads((folder / "tokenizer.json").read_bytes()),
            "padding": None,
            "truncation": None,
        }
        self._tokenizer = Tokenizer.from_str(json.dumps(tokenizer)).compile()
        self.positions: int = self._config["max_position_embeddings"]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def embed(self, tokens: Sequence[int]) -> Floats:
        """Return a vector of length 1. Raises ValueError for a token that the model lacks."""
        if not all(0 <= token < self._config["vocab_size"] for token in tokens):
            raise ValueError("A token id is outside the vocabulary of the sandbox's model. Send text.")
        word, position, kind = (
            self._weights[f"embeddings.{table}_embeddings.weight"]
            for table in ("word", "position", "token_type")
        )
        states = self._norm(word[list(tokens)] + position[: len(tokens)] + kind[0], "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            states = self._layer(states, f"encoder.layer.{number}")
        mean = states.mean(axis=0)
        return np.asarray(mean / np.linalg.norm(mean), dtype=np.float32)

    def _layer(self, states: Floats, name: str) -> Floats:
        length = len(states)
        heads = self._config["num_attention_heads"]
        query, key, value = (
            self._dense(states, f"{name}.attention.self.{part}").reshape(length, heads, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = (weights / weights.sum(axis=-1, keepdims=True) @ value).swapaxes(0, 1).reshape(length, -1)
        states = self._add(states, attended, f"{name}.attention.output")
        inner = self._dense(states, f"{name}.intermediate.dense")
        gelu = 0.5 * inner * (1 + np.tanh(0.7978846 * (inner + 0.044715 * inner**3)))  # NumPy has no erf
        return self._add(states, gelu, f"{name}.output")

    def _add(self, states: Floats, change: Floats, name: str) -> Floats:
        return self._norm(states + self._dense(change, f"{name}.dense"), name)

    def _dense(self, states: Floats, name: str) -> Floats:
        return np.asarray(states @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"])

    def _norm(self, states: Floats, name: str) -> Floats:
        centred = states - states.mean(axis=-1, keepdims=True)
        scaled = centred / np.sqrt(centred.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        return np.asarray(
            scaled * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]
        )
