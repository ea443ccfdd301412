# Qwen2-7B-Instruct in Docker on one v6e chip, with the values of Google's tutorial.
# `--set tpu.type=v6e-4` uses four chips: tensor parallelism follows the TPU.
tpu:
  type: v6e-1
  zone: us-east5-a
  runtime_version: v2-alpha-tpuv6e
install:
  method: docker
  image: vllm/vllm-tpu:v0.31.0
  shm_size: 10gb
  mounts: [/dev/shm:/dev/shm]
serve:
  model: Qwen/Qwen2-7B-Instruct
  port: 8000
  args:
    seed: 42
    gpu-memory-utilization: 0.98
    max-num-batched-tokens: 1024
    max-num-seqs: 128
    max-model-len: 4096
env:
  HF_HOME: /dev/shm
secrets: [HF_TOKEN] # optional: the model is not gated
bench:
  requests: 1000 # random prompts, all at once
  seed: 100
limits:
  lifetime: 4h # `tpuctl extend 2h` adds to it
