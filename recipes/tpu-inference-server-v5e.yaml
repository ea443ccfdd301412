# The tpu-inference-server package, on the VM's loopback. It puts every model on its first chip,
# so `--set tpu.type=v5e-1` serves the same for a quarter of the price.
tpu:
  type: v5litepod-4
  zone: us-central1-a
serve:
  - engine: tpu-inference-server
    model: mistralai/Mistral-7B-Instruct-v0.2
    name: mistral-7b
    args: {dtype: bfloat16}
  - engine: tpu-inference-server
    model: gpt2
    args: {dtype: float32}
secrets: [HF_TOKEN] # if the Hub asks you to accept Mistral's terms
limits:
  lifetime: 4h # `tpuctl extend 2h` adds to it
