# Llama-3.1-8B from the vllm-tpu wheel on four v6e chips, with the values of Google's tutorial.
# It is a base model: use /v1/completions, since it has no chat template.
# To run the VM as your own service account: --set tpu.service_account=EMAIL
tpu:
  type: v6e-4
  runtime_version: v2-alpha-tpuv6e
install:
  method: pip
  python: 3.12
serve:
  model: meta-llama/Llama-3.1-8B
  args:
    max-model-len: 2048
secrets: [HF_TOKEN] # needed: accept the model's licence on the Hub first
bench:
  input_tokens: 1820 # random, with no shared prefix
  output_tokens: 128
limits:
  lifetime: 4h # `tpuctl extend 2h` adds to it
