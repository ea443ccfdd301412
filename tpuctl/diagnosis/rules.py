"""The failures that tpuctl knows: how each shows in a log, what it means, and what cures it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tpuctl.preflight import flags, memory
from tpuctl.recipe.server_args import Args

Words = str | Callable[[re.Match[str], Args], str]


@dataclass(frozen=True)
class Rule:
    """In a text, `{0}` is the pattern's first group. A function also gets the server's flags."""

    cause: str
    pattern: str
    message: Words
    hint: Words
    unless_after: str | None = None  # an earlier line that rules it out
    unless_before: str | None = None  # a later line, which shows that the program got over it


def _more_memory(_: re.Match[str], args: Args) -> str:
    share = memory.utilisation(args)
    return (
        "Use more chips (--set tpu.type=..., with tensor-parallel-size left out), "
        "or a quantised or smaller model."
        + (" If little is missing: --set serve.args.gpu-memory-utilization=0.98" if share < 0.98 else "")
    )


def _more_headroom(_: re.Match[str], args: Args) -> str:
    share = max(memory.utilisation(args) - 0.1, 0.1)
    return f"Leave more HBM outside the KV cache: --set serve.args.gpu-memory-utilization={share:.2f}"


def _less_hbm(match: re.Match[str], args: Args) -> str:
    return (
        f"{_more_headroom(match, args)}\nIf that does not help, lower max-num-batched-tokens, "
        "or use more chips, with tensor-parallel-size left out."
    )


def _half_the_context(args: Args) -> str:
    return f"--set serve.args.max-model-len={max((memory.context_length(args) or 8192) // 2, 1)}"


def _without_the_flags(match: re.Match[str], _: Args) -> str:
    names = re.findall(r"(?<!\S)--([\w-]+)", match[1])
    guesses = [
        f"For --{n}, did you mean --{close}?"
        for n in names
        if (close := flags.suggestion(n)) not in (None, n)
    ]
    removals = " ".join(f"--set serve.args.{name}=" for name in names)
    return "\n".join([*guesses, f"To remove: {removals}" if removals else "Remove it from serve.args."])


_TOKEN = (
    "Accept the model's licence on the Hub, export an HF_TOKEN that can read it, and list it under `secrets`."
)
_APT_LOCK = "E: (?:Could not get lock|Unable to (?:acquire the dpkg|lock dir))"
_HBM = (
    r"(?i)out of memory in memory space hbm|Attempting to (?:allocate|reserve) \d|RESOURCE_EXHAUSTED.*\bhbm\b"
)
_ANY_TP = "Let tpuctl choose: --set serve.args.tensor-parallel-size="
_OTHER_VERSION = "Try a newer install.version, or another serve.model."

# The earliest line that any of these matches is the cause. On one line, the first rule wins.
CAUSES = [
    Rule(
        "disk_full",
        r"(?i)no space left on device|disk quota exceeded|don't have enough free space",
        "The VM's disk is full.",
        "Its 100 GiB cannot be enlarged. "
        "Put the weights in memory with --set serve.download_dir=/dev/shm/models, "
        "or find what fills it: tpuctl ssh -- sudo du -xhd2 /",
    ),
    Rule(
        "tpu_busy",
        r"TPU is already in use(?: by process with pid (\d+))?|libtpu_lockfile|libtpu multi-process lockfile"
        r"|/dev/(?:vfio/|accel)\d+\)?: Device or resource busy",
        lambda match, _: (
            "Another process holds the TPU" + (f" (libtpu names process {match[1]})." if match[1] else ".")
        ),
        "End it, and have no install.setup script leave JAX running. If nothing holds the TPU: "
        "tpuctl ssh -- sudo rm /tmp/libtpu_lockfile",
    ),
    Rule(
        "weights_too_big",
        r"total_hbm_used_gb=([\d.]+)\w* exceeds total_hbm_limit_cap_gb=([\d.]+)",
        "The weights take {0} GiB of HBM, and vLLM may use only {1} GiB.",
        _more_memory,
    ),
    Rule(
        "weights_too_big",
        r"No available memory for the cache blocks",
        "The weights leave no HBM for the KV cache.",
        _more_memory,
    ),
    Rule(
        "context_too_long",
        r"larger than the available KV cache.*estimated maximum model length is (\d+)",
        "The context is too long for the KV cache: vLLM's own maximum here is {0} tokens.",
        "Use more chips, or: --set serve.args.max-model-len={0}",
    ),
    Rule(
        "context_too_long",
        r"larger than the available KV cache",
        "The context is too long for the KV cache.",
        lambda _, args: f"Use more chips, or: {_half_the_context(args)}",
    ),
    Rule(
        "context_too_long",
        r"max_model_len \((\d+)\) is greater than the derived max_model_len \(\w+=(\d+)",
        "A context of {0} tokens is longer than the model's: vLLM's own maximum is {1} tokens.",
        "Try --set serve.args.max-model-len={1}",
    ),
    Rule(
        "bad_parallelism",
        r"attention heads \((\d+)\) must be divisible by tensor parallel size \((\d+)\)",
        "Tensor parallelism {1} does not divide the model's {0} attention heads.",
        _ANY_TP,
    ),
    Rule(
        "bad_parallelism",
        r"Insufficient devices for.*found (\d+), expected (\d+)",
        "The parallelism needs {1} devices, and the TPU has {0}.",
        _ANY_TP,
    ),
    Rule(
        "program_memory",
        r"RESOURCE_EXHAUSTED: Error loading program",
        "HBM has no room left for a compiled program. This is not a quota.",
        _more_headroom,
    ),
    Rule(
        "smem_exhausted",
        r"(?i)ran out of memory in memory space smem",
        "A kernel's page tables do not fit the chip's scalar memory (smem). More HBM does not help.",
        lambda _, args: f"They grow with max-num-seqs and the context. Lower one: {_half_the_context(args)}",
    ),
    Rule(
        "vmem_exhausted",
        r"(?i)ran out of memory in memory space vmem",
        "A kernel's blocks do not fit the chip's vector memory (vmem). More HBM does not help.",
        lambda _, args: f"Lower max-num-batched-tokens, or the context: {_half_the_context(args)}",
    ),
    Rule(
        "hbm_exhausted",
        _HBM,
        "The TPU ran out of its main memory (hbm) before it had a KV cache.",
        "Use more chips, with tensor-parallel-size left out, or a quantised or smaller model. "
        "A lower gpu-memory-utilization helps only later in the start-up.",
        unless_after=r"KV cache size:|Init kv-cache|Precompile |Application startup complete",
    ),
    Rule("hbm_exhausted", _HBM, "The TPU ran out of its main memory (hbm).", _less_hbm),
    Rule(
        "bad_flag", r"error: unrecognized arguments: (.*)", "This vLLM does not have: {0}", _without_the_flags
    ),
    Rule(
        "bad_flag",
        r"^vllm[\w ]*: error: (.*)",
        "vLLM refuses its command line: {0}",
        "Mend that flag in serve.args.",
    ),
    Rule(
        "hub_refusal",
        r"(?i)gated ?repo|not in the authorized list",
        "The Hub refused a gated model: there is no token, or its licence is not accepted.",
        _TOKEN,
    ),
    Rule(
        "hub_refusal",
        r"Invalid credentials in Auth|Invalid user token",
        "The Hub does not accept the HF_TOKEN.",
        "Export a new one, and run `tpuctl up` again.",
    ),
    Rule(
        "hub_refusal",
        r"Repository ?Not ?Found",
        "The Hub has no such repository, or it is private.",
        "Check the models that serve.args names. A private one needs HF_TOKEN under `secrets`.",
    ),
    Rule(
        "hub_busy",
        r"HfHubHTTPError.*\b429\b|\b429 (?:Client Error|Too Many).*(?:/resolve/|/api/models/)",
        "The Hub is throttling the VM's address.",
        "List HF_TOKEN under `secrets`, which raises the limit, or try again later.",
    ),
    Rule(
        "hub_refusal",
        r"(?:huggingface_hub|HfHubHTTPError).*\b(40[13])\b|\b(40[13]) Client Error.*(?:/resolve/"
        r"|/api/models/)",
        lambda match, _: f"The Hub refused a download with {match[1] or match[2]}.",
        _TOKEN,
    ),
    Rule(
        "unsupported_generation",
        r"Unsupported tpu_version=(\d+)|TPU version must be \d+ or higher",
        "vLLM's TPU kernels do not support this generation of TPU.",
        "Use a v5e or a v6e: --set tpu.type=v6e-4",
    ),
    Rule(
        "unsupported_model",
        r"(\S+) quantization (?:method not supported|is currently not supported)",
        "vLLM does not support {0} quantisation on a TPU.",
        "Choose an unquantised or an fp8 copy of the model, and remove `quantization` from serve.args.",
    ),
    Rule(
        "unsupported_model",
        r"architectures (\[.*?\]) are not supported for now"
        r"|(?:has model type (\S+) but )?Transformers does not recognize",
        lambda match, _: (
            f"This vLLM does not know the model's architecture {match[1] or match[2] or ''}".strip() + "."
        ),
        _OTHER_VERSION,
    ),
    Rule(
        "remote_code",
        r"Error: .*(?:consider setting|pass the argument) `trust_remote_code=True`",
        "The model needs code of its own to be run.",
        "If you trust its authors: --set serve.args.trust-remote-code=true",
    ),
    Rule(
        "docker_permission",
        r"(?i)permission denied while trying to connect to the docker (?:API|daemon)",
        "The VM's user may not use Docker.",
        "Write `sudo docker` in install.setup.host.",
    ),
]

# Programs often wait these out, so they count only where nothing above is found.
PASSING = [
    Rule(
        "apt_lock",
        rf"^{_APT_LOCK}(?!.*Permission denied)(?!.*are you root)",
        "apt is locked, as it is for some minutes after boot while the VM updates itself.",
        "In install.setup, write `until sudo apt-get update; do sleep 10; done`, "
        "and `sudo apt-get -o DPkg::Lock::Timeout=900 install ...`.",
        unless_before=rf"^(?!{_APT_LOCK}|N: )",
    ),
    Rule(
        "no_route",
        # pip warns of each retry, and only its last one counts.
        r"(?i)^(?!.*Retry\(total=[1-9]).*(?:Network is unreachable|No route to host|Could not resolve"
        r"|Temporary failure (?:in name )?resol|Name or service not known|dns error|tcp connect error"
        r"|client error \(Connect\)|Retry\(total=0.*(?:Connect|Proxy)|dial tcp .*(?:timeout|no such host)"
        r"|while waiting for connection|https?://.*context deadline exceeded|curl: \((?:6|7|28)\)"
        r"|(?:Could not|Failed to) connect to \S+(?::| port )(?:80|443)\b|couldn't connect to 'http"
        r"|operation timed out)",
        "The VM cannot reach the host that the log names: it has no route out, or the name is wrong. "
        "Anything that follows about packages or versions is a consequence.",
        "Give tpu.network a route to the internet (its firewall, or Cloud NAT), or set env.HTTPS_PROXY.",
        unless_before=r"^(?:(?:Get|Hit):\d|Fetched [1-9]|Successfully|Downloading|Resolved \d)|Pull complete",
    ),
]

# These also wrap the causes above, so they count only where none of those is found.
FALLBACKS = [
    Rule(
        "resolver_conflict",
        r"No solution found when resolving|ResolutionImpossible|have conflicting dependencies"
        r"|No matching distribution found|Found \d+ incompatibilit",
        "No set of package versions satisfies the install.",
        "Check install.version and install.python, and loosen or remove the pins in install.packages.",
        unless_before=r"hint: An index .*(?:401 Unauthorized|403 Forbidden)",
    ),
    Rule(  # uv words a refusal as a conflict, so this is what the rule above rules out
        "index_refusal",
        r"No solution found when resolving",
        "A package index refused the VM (401 or 403), so a package could not be found.",
        "Check the address and the credentials of the index that the log names, "
        "or ask its owner to allow the package.",
    ),
    Rule(
        "no_tpu",
        r"Unable to initialize backend 'tpu'|No GPU/TPU found|Device' object has no attribute 'coords'",
        "JAX finds no TPU on the VM.",
        "Remove tpu.runtime_version, so that tpuctl picks the generation's own, "
        "and any JAX_PLATFORMS from env.",
    ),
    Rule(
        "engine_hung",
        r"Timed out waiting for engine|TimeoutError: RPC call to \w+ timed out",
        "vLLM's engine hung, and vLLM gave up waiting for it.",
        "Remove any VLLM_*TIMEOUT* from env and raise limits.ready, "
        "or compile less with a lower max-num-batched-tokens.",
    ),
]

# These count only in a log with no other exception: vLLM has a second loader, and any crash ends the engine.
LAST_RESORTS = [
    Rule(
        "unsupported_model",
        r"UnsupportedArchitectureError",
        "vLLM's TPU backend lacks the model's architecture.",
        f"Try its other loader with --set env.MODEL_IMPL_TYPE=vllm. {_OTHER_VERSION}",
    ),
    Rule(
        "engine_died",
        r"EngineDeadError|engine core exited unexpectedly",
        "vLLM's engine process died and left no error, as it does when it is killed.",
        "See whether the VM ran out of memory: tpuctl ssh -- sudo dmesg. `tpuctl restart` starts it again.",
    ),
    Rule(
        "engine_hung",
        r"TPU backend initialization is taking more than",
        "JAX hangs while it opens the TPU, as it does when it waits for other hosts.",
        "Remove any TPU_* and JAX_* variables from env.",
    ),
]

TIERS = [CAUSES, PASSING, FALLBACKS, LAST_RESORTS]
