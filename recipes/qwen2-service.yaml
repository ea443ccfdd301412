# Qwen2-7B-Instruct as a team's endpoint: two to four v6e chips behind one URL, on spot where there is any.
# A small VM looks after it, so your machine may be off. `tpuctl plan` shows the most that it can cost.
tpu:
  type: v6e-1
  zones: [us-east5-a, us-east5-b] # replicas spread over these
  capacity: [spot, on-demand] # on-demand covers while there is no spot
serve:
  model: Qwen/Qwen2-7B-Instruct
  name: qwen2 # what clients ask for. Keep it when the model changes
  args:
    max-num-seqs: 128
    max-model-len: 4096
service:
  replicas: {min: 2, max: 4}
  concurrency: 64 # requests under way for each replica, above which one is added
  on_demand: 1 # this many are never spot
  # expose: {allow: [203.0.113.0/24]}
limits:
  lifetime: 4h # of the whole service. Remove it for one that stays
