"""The settings under which the real vLLM serves on a CPU."""

HBM_GIB = 0.75  # what the plugin reports
# Without --no-async-scheduling, the CPU backend gives wrong text.
ARGS = (
    "--dtype float32 --no-async-scheduling --max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 32"
)
