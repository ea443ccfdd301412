import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuctl.diagnosis import rules
from tpuctl.diagnosis.reading import diagnose, runs_in

ENGINE = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
API = "(APIServer pid=6) ERROR 01-02 03:04:05 [serving.py:1] "
WARNING = "(APIServer pid=6) WARNING 01-02 03:04:05 [utils.py:1] "
HARMLESS = [
    "Failed to import from vllm._C: ModuleNotFoundError('vllm._C')",
    "Pin memory is not supported on TPU.",
    "[W102 03:04:05.6 socket.cpp:7] [c10d] Name or service not known",
    f"{WARNING}A low ulimit can cause `OSError: [Errno 24] Too many open files`",
    f"{WARNING}UnsupportedArchitectureError: Falling back to vLLM-native code",
    f"{WARNING}Could not write the compile cache: No space left on device",
    "WARNING: Retrying (Retry(total=4, connect=None)) after NewConnectionError('Network is unreachable')",
    "Waiting for cache lock: Could not get lock /var/lib/dpkg/lock-frontend",
]
FRAMES = [f'{ENGINE}  File "x.py", line 1, in load', f'{ENGINE}    raise Error("gated repo")'] * 40
WRAPPER = [*FRAMES, "RuntimeError: Engine core initialization failed. See root cause above."]
READY = "INFO:     Application startup complete."
DEAD = f"{API}vllm.v1.engine.exceptions.EngineDeadError: see above"
BACKEND = "RuntimeError: Unable to initialize backend 'tpu': "

ENGINE_ERRORS = [
    (
        "ValueError: total_hbm_used_gb=61.0GiB exceeds total_hbm_limit_cap_gb=28.3GiB by 32GiB.",
        "weights_too_big",
        "61.0 GiB",
    ),
    ("ValueError: No available memory for the cache blocks.", "weights_too_big", "more chips"),
    (
        "ValueError: 9 GiB is larger than the available KV cache. "
        "The estimated maximum model length is 5120.",
        "context_too_long",
        "max-model-len=5120",
    ),
    ("ValueError: 9 GiB is larger than the available KV cache.", "context_too_long", "max-model-len=8192"),
    (
        "  Value error, max_model_len (70000) is greater than the derived max_model_len "
        "(n_positions=1024.0 or",
        "context_too_long",
        "max-model-len=1024",
    ),
    (
        "  Value error, attention heads (28) must be divisible by tensor parallel size (8).",
        "bad_parallelism",
        "28 attention heads",
    ),
    (
        "ValueError: Insufficient devices for 2D mesh: found 4, expected 8.",
        "bad_parallelism",
        "needs 8 devices",
    ),
    (
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Error loading program 'jit_step': Attempting to reserve 2.1G",
        "program_memory",
        "utilization=0.83",
    ),
    (
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.",
        "hbm_exhausted",
        "before it had a KV cache",
    ),
    ("ValueError: RESOURCE_EXHAUSTED: Attempting to allocate 448.00M.", "hbm_exhausted", "more chips"),
    (
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.",
        "vmem_exhausted",
        "max-num-batched-tokens",
    ),
    (
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space smem.",
        "smem_exhausted",
        "max-model-len=8192",
    ),
    (f"{BACKEND}ABORTED: The TPU is already in use by process with pid 4242.", "tpu_busy", "process 4242"),
    (
        f"{BACKEND}FAILED_PRECONDITION: open(/dev/vfio/3): Device or resource busy",
        "tpu_busy",
        "holds the TPU",
    ),
    (f"{BACKEND}ABORTED: remove /tmp/libtpu_lockfile", "tpu_busy", "rm /tmp/libtpu_lockfile"),
    (f"{BACKEND}no device found", "no_tpu", "runtime_version"),
    ("OSError: You are trying to access a gated repo.", "hub_refusal", "licence"),
    (
        "huggingface_hub.errors.HfHubHTTPError: Invalid credentials in Authorization header",
        "hub_refusal",
        "does not accept",
    ),
    (
        "huggingface_hub.errors.RepositoryNotFoundError: 401 Client Error.",
        "hub_refusal",
        "no such repository",
    ),
    ("huggingface_hub.errors.HfHubHTTPError: 403 Client Error.", "hub_refusal", "403"),
    ("huggingface_hub.errors.HfHubHTTPError: 429 Client Error.", "hub_busy", "throttling"),
    ("OSError: [Errno 28] No space left on device", "disk_full", "download_dir"),
    ("NotImplementedError: Unsupported tpu_version=4.", "unsupported_generation", "v6e"),
    ("NotImplementedError: gptq quantization method not supported.", "unsupported_model", "gptq"),
    ("ValueError: Model architectures ['OddLM'] are not supported for now.", "unsupported_model", "OddLM"),
    (
        "loader.UnsupportedArchitectureError: ['OddLM'] not registered.",
        "unsupported_model",
        "MODEL_IMPL_TYPE",
    ),
    (
        "RuntimeError: No config; consider setting `trust_remote_code=True`.",
        "remote_code",
        "trust-remote-code",
    ),
    ("TimeoutError: Timed out waiting for engine core processes to start.", "engine_hung", "limits.ready"),
]
OTHER_LOGS = [
    (["vllm: error: unrecognized arguments: --max-modle-len 9"], "bad_flag", "did you mean --max-model-len"),
    (["vllm serve: error: argument --dtype: invalid choice: 'x'"], "bad_flag", "--dtype"),
    (["E: Could not get lock /var/lib/apt/lists/lock. It is held by process 9"], "apt_lock", "Lock::Timeout"),
    (
        ["permission denied while trying to connect to the docker API at unix:///x"],
        "docker_permission",
        "sudo",
    ),
    (
        ["Got permission denied while trying to connect to the Docker daemon socket"],
        "docker_permission",
        "sudo",
    ),
    (
        ["  x No solution found when resolving dependencies:", "  Because a needs numba==1"],
        "resolver_conflict",
        "install.packages",
    ),
    (["ERROR: No matching distribution found for vllm-tpu==9"], "resolver_conflict", "install.version"),
    *(
        (["error: No solution found when resolving dependencies", hint], "index_refusal", "credentials")
        for hint in (
            "hint: An index (https://example.com/simple) returned a 403 Forbidden error.",
            "hint: An index URL (https://example.com/simple) could not be queried (401 Unauthorized)",
        )
    ),
    (
        [
            "WARNING: Retrying (Retry(total=0)) after ConnectTimeoutError()",
            "ERROR: No matching distribution found for uv",
        ],
        "no_route",
        "NAT",
    ),
    (["error: Failed to fetch", "  Caused by: dns error"], "no_route", "NAT"),
    (["fatal: unable to access 'x': Could not resolve host: example.com"], "no_route", "NAT"),
    (["Error response from daemon: Get x: dial tcp 192.0.2.1:443: i/o timeout"], "no_route", "NAT"),
    (
        ["UserWarning: TPU backend initialization is taking more than 60.0 seconds."],
        "engine_hung",
        "other hosts",
    ),
    ([READY, f"{API}ValueError: one bad request", DEAD], "engine_died", "dmesg"),
    (
        [READY, f"{ENGINE}XlaError: Ran out of memory in memory space hbm", DEAD],
        "hbm_exhausted",
        "utilization=0.83",
    ),
    ([READY, f"{API}Cannot fetch an image: Name or service not known", DEAD], "engine_died", "dmesg"),
    (
        ['Error response from daemon: Get "https://r.example/v2/": context deadline exceeded'],
        "no_route",
        "NAT",
    ),
    (["curl: (28) Connection timed out after 9 ms"], "no_route", "NAT"),
    (["Network is unreachable", "OSError: No space left on device"], "disk_full", "disk"),
    (
        [f"{ENGINE}UnsupportedArchitectureError: x", f"{ENGINE}OSError: No space left on device"],
        "disk_full",
        "disk",
    ),
]
CASES = [
    *(
        ([*FRAMES, f"{ENGINE}{line}" if line[0] != " " else "", line, *WRAPPER], *rest)
        for line, *rest in ENGINE_ERRORS
    ),
    *OTHER_LOGS,
]


@pytest.mark.parametrize(("log", "cause", "says"), CASES, ids=[case[1] for case in CASES])
def test_each_known_failure_is_found_among_harmless_lines_and_wrappers(log, cause, says):
    found = diagnose([*HARMLESS, *log], {"gpu-memory-utilization": 0.93, "max-model-len": 16384})

    assert found.cause == cause
    assert says in f"{found.message} {found.hint}"
    assert 1 <= len(found.log) <= 3


def test_every_cause_has_a_case():
    assert {rule.cause for rule in itertools.chain(*rules.TIERS)} == {c[1] for c in CASES}


def test_the_first_cause_wins():
    log = ["OSError: No space left on device", "ValueError: The TPU is already in use"]

    assert [diagnose(lines).cause for lines in (log, log[::-1])] == ["disk_full", "tpu_busy"]


@pytest.mark.parametrize(
    "log",
    [
        HARMLESS,
        ["OSError: No space left on device", READY, "INFO:     Shutting down"],
        [f"{ENGINE}UnsupportedArchitectureError: x", f"{ENGINE}KeyError: 'rope'"],
        ["E: Could not get lock /var/lib/apt/lists/lock", "E: Unable to locate package x"],
        ["W: (101: Network is unreachable)", "Fetched 9 MB in 1s", "E: Unable to locate package x"],
        ["E: Could not open lock file /var/lib/dpkg/lock (13: Permission denied)"],
        ["requests.HTTPError: 403 Client Error: Forbidden for url: https://example.com/wheel"],
    ],
)
def test_it_does_not_guess(log):
    found = diagnose(log)

    assert (found.cause, found.hint, found.log) == (None, None, log)


def test_an_unknown_failure_shows_the_engines_first_error_and_the_tail():
    noise = [f"line {number}" for number in range(40)]
    found = diagnose([READY, *FRAMES, f"{ENGINE}KeyError: 'rope'", *noise, DEAD])

    assert (found.cause, found.message) == (None, "The engine's first error was: KeyError: 'rope'")
    assert (found.log[0], found.log[-2:]) == (f"{ENGINE}KeyError: 'rope'", ["line 39", DEAD])


def test_a_log_is_split_by_command():
    assert runs_in(["$ one", "a", "$ two", "$ three", "b"]) == [["a"], ["b"]]


@given(st.lists(st.text() | st.sampled_from([line for log, *_ in OTHER_LOGS for line in log])))
def test_any_log_can_be_read(log):
    assert len(diagnose(log).log) <= 27
