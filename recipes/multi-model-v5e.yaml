# Two models behind one URL, each on chips of its own. A request's `model` chooses.
# One chip is left for `tpuctl models load`.
tpu:
  type: v5litepod-4
  zone: us-central1-a
serve:
  - model: Qwen/Qwen2-7B-Instruct
    chips: 2 # its 14.2 GiB of weights would leave one v5e chip no room for a KV cache
    args:
      max-model-len: 4096
  - model: Qwen/Qwen3-4B
    chips: 1
    args:
      max-model-len: 4096
limits:
  lifetime: 4h # `tpuctl extend 2h` adds to it
