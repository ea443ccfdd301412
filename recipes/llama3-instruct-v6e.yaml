# Llama-3.1-8B-Instruct on one v6e chip for a repeatable evaluation, with the values of Tensorfuse's guide.
# The model's commit and the installed packages are recorded at the first `up`.
tpu:
  type: v6e-1
install:
  method: pip
  version: 0.28.0
  python: 3.12
serve:
  model: meta-llama/Llama-3.1-8B-Instruct
  name: tpu-llama
  args:
    max-model-len: 2048
    max-num-seqs: 1
secrets: [HF_TOKEN] # needed: accept the model's licence on the Hub first
bench: # it serves one request at a time, so the rates are low
  requests: 30
  input_tokens: [128, 1024]
  rates: [0.25, 0.5, 1]
limits:
  lifetime: 4h # `tpuctl extend 2h` adds to it
