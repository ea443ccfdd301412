"""Folders of models and adapters, as trainers save them."""

import json
import math
import random

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "hidden_size": 512,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}


def header_of(shapes):
    """Return the start of a safetensors file of bfloat16 tensors, and the size of its data."""
    header = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [size, size := size + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text, size


def safetensors(shapes, seed=0):
    start, size = header_of(shapes)
    return start + random.Random(seed).randbytes(size)


def model_files(**config):
    return {
        "config.json": json.dumps({**CONFIG, **config}).encode(),
        "model.safetensors": safetensors({"model.embed_tokens.weight": [100, 512]}),
        "tokenizer.json": b"{}",
    }


def adapter_files(rank=8, width=512, layer=1, **config):
    name = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
    shapes = {f"{name}.lora_A.weight": [rank, width], f"{name}.lora_B.weight": [width, rank]}
    stated = {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": ["q_proj"], **config}
    return {
        "adapter_config.json": json.dumps(stated).encode(),
        "adapter_model.safetensors": safetensors(shapes),
    }


def save(folder, files):
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder
