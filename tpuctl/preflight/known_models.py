"""The shapes of common models, for when the Hub cannot be read."""

from tpuctl.preflight.model_body import Body
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.model_traits import GENERATE

# Billions of parameters, layers, heads, KV heads, head width, positions.
_SHAPES = {
    "meta-llama/Llama-3.1-8B meta-llama/Llama-3.1-8B-Instruct": (8.030, 32, 32, 8, 128, 131072),
    "meta-llama/Llama-3.1-70B-Instruct meta-llama/Llama-3.3-70B-Instruct": (70.554, 80, 64, 8, 128, 131072),
    "meta-llama/Llama-2-7b-chat-hf": (6.738, 32, 32, 32, 128, 4096),
    "Qwen/Qwen2-7B-Instruct": (7.616, 28, 28, 4, 128, 32768),
    "Qwen/Qwen3-4B": (4.022, 36, 32, 8, 128, 40960),
    "Qwen/Qwen3-32B": (32.762, 64, 64, 8, 128, 40960),
    "mistralai/Mistral-7B-Instruct-v0.2": (7.242, 32, 32, 8, 128, 32768),
    "google/gemma-2b-it": (2.506, 18, 8, 1, 256, 8192),
    "gpt2 openai-community/gpt2": (0.124, 12, 12, 12, 64, 1024),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (0.1345, 30, 9, 3, 64, 8192),
}
# Width, vocabulary, and whether the embeddings are a table apart from the output layer.
_BODIES = {
    "llama-3.1-8b": (4096, 128256, True),
    "70b": (8192, 128256, True),
    "llama-2-7b": (4096, 32000, True),
    "qwen2-7b": (3584, 152064, True),
    "qwen3-4b": (2560, 151936, False),
    "qwen3-32b": (5120, 151936, True),
    "mistral-7b": (4096, 32000, True),
    "gemma-2b": (2048, 256000, False),
    "gpt2": (768, 50257, False),
    "smollm2": (576, 49152, False),
}
_ARCHITECTURES = {  # by a word of the name
    "llama": "LlamaForCausalLM",
    "smollm2": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
_DTYPES = {"meta-llama/llama-2-7b-chat-hf": "float16", "gpt2": "float32", "openai-community/gpt2": "float32"}
_GATED = ("meta-llama/", "google/gemma")


def known_facts(model: str) -> ModelFacts | None:
    wanted = model.lower().replace("/meta-llama-3.1", "/llama-3.1")  # their earlier names
    for names, (billions, layers, heads, kv_heads, head_dim, positions) in _SHAPES.items():
        if wanted in names.lower().split():
            width, vocabulary, is_apart = next(body for word, body in _BODIES.items() if word in wanted)
            return ModelFacts(
                body=Body(
                    depth=layers, width=width, vocabulary=vocabulary, looked_up=is_apart * width * vocabulary
                ),
                layers=layers,
                heads=heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                parameters=round(billions * 1e9),
                positions=positions,
                longest=positions,
                task=GENERATE,
                dtype=_DTYPES.get(wanted, "bfloat16"),
                architectures=tuple(name for word, name in _ARCHITECTURES.items() if word in wanted),
            )
    return None


def is_known_to_be_gated(model: str) -> bool:
    return model.lower().startswith(_GATED)
