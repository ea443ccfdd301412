import numpy
import pytest

from tpuctl.bench import costs
from tpuctl.bench.figures import Measured, Sample, figures_of, misses
from tpuctl.bench.prompt_file import read_prompts
from tpuctl.bench.result import Costs, Result, Run
from tpuctl.bench.workload import points
from tpuctl.errors import UsageError
from tpuctl.recipe.bench import Bench, Targets

MEASURED = Measured(
    [
        Sample(ttft=0.2, itls=[0.1, 0.3], input_tokens=10, output_tokens=5),  # chunks of several tokens
        Sample(ttft=1.0, itls=[0.5], input_tokens=10, output_tokens=2),
        Sample(ttft=0.3, input_tokens=10, output_tokens=1),
        Sample("HTTP 500"),
    ],
    duration=2,
)


def test_vllms_definitions():
    figures = figures_of(MEASURED, Targets(ttft=0.5, tpot=0.1))

    assert {name: figures[name] for name in ("completed", "failed", "accepted")} == {
        "completed": 3,
        "failed": 1,
        "accepted": 2,
    }
    assert (figures["output_throughput"], figures["total_token_throughput"], figures["request_goodput"]) == (
        4,
        19,
        1,
    )
    assert figures["mean_tpot_ms"] == pytest.approx(300), "an answer of one token has none"
    assert figures["median_itl_ms"] == pytest.approx(300), "gaps are pooled"
    assert figures["p99_ttft_ms"] == pytest.approx(numpy.percentile([200, 1000, 300], 99))


def test_thresholds():
    figures = figures_of(MEASURED, Targets())

    assert misses(figures, Bench(at_least={"completed": 3}, at_most={"failed": 1})) == []
    assert len(misses(figures, Bench(at_least={"completed": 4}, at_most={"failed": 0}))) == 2
    assert misses(figures_of(Measured([Sample("x")], 1), Targets()), Bench(at_most={"p99_ttft_ms": 1}))


def test_costs_alone_and_with_overhead():
    run = Run(input_tokens=10, output_tokens=5, rate="inf", figures=figures_of(MEASURED, Targets(ttft=0.5)))
    known = Costs(per_hour=3600, startup_seconds=30)
    result = Result(label="x", created_at=0, sandbox=False, source="vm", settings={}, runs=[run], costs=known)
    costs.settle(result, billed_seconds=100)

    assert (run.cost_alone.dollars, run.cost_alone.dollars_per_million_output_tokens) == (2, 250_000)
    assert (
        run.cost_alone.accepted_requests_per_dollar,
        run.cost_with_overhead.accepted_requests_per_dollar,
    ) == (1, 0.02)
    assert result.costs.idle_seconds == 68


def test_arrivals_have_the_rate_exactly_and_are_the_same_each_time():
    first, second = (points(Bench(requests=50, rates=[10]), [])[0].arrivals() for _ in range(2))

    assert (first, first[-1]) == (second, pytest.approx(5))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", b"one\r\n\r\ntw\xc3\xb6\r\n"),
        ("p.txt", "one\ntwö".encode("utf-16")),
        ("p.txt", "one\rtwö\r".encode()),
        ("p.jsonl", b'\xef\xbb\xbf{"prompt": "one", "x": 1}\n"tw\\u00f6"\n'),
        ("p.json", b'[\n"one",\n{"prompt": "tw\\u00f6"}]'),
    ],
)
def test_prompt_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)

    assert read_prompts(Bench(prompts=str(tmp_path / name))) == ["one", "twö"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "no prompts"),
        (b'"a"\n{', ":2 is not JSON"),
        (b'{"text": "a"}', ":1 has no text"),
        (b"\xff\xff\xff", "UTF-8"),
    ],
)
def test_a_wrong_prompt_file(tmp_path, content, says):
    (tmp_path / "p.jsonl").write_bytes(content)

    with pytest.raises(UsageError, match=says):
        read_prompts(Bench(prompts=str(tmp_path / "p.jsonl")))
