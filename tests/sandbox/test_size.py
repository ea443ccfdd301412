"""`size --measure` from end to end, with the sandbox's stand-in for `vllm bench serve`."""

from pathlib import Path


def test_a_search_ends_with_a_recipe_that_runs_and_teaches_the_estimate_nothing(cli):
    question = ["Qwen/Qwen2-7B-Instruct", "--rate=2", "--target=p95_ttft=60s", "--type=v6e-1"]
    found = cli(
        "size", *question, "--measure", "--budget=5", "--starts=2", "--sandbox", "--force", "--json"
    ).json

    assert (found["sandbox"], found["confirmed"], 0 < found["spent"] <= 5) == (True, True, True)
    assert cli.processes() == []
    page = Path(cli.folder, found["report"]).read_text()
    assert "They are not a TPU" in page and 'class="met"' in page
    assert "says nothing about a TPU" in found["text"]
    estimate = cli("estimate", found["path"], "--results", Path(found["path"]).parent, "--json").json
    assert estimate["own_runs"] == 0
