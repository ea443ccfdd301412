"""Each command's place in `--help`, and its example."""

# The words after the command's own, for each group.
GROUPS = {
    "Get started": {
        "doctor": "--project my-project",
        "init": "Qwen/Qwen3-8B -o qwen3.yaml",
        "recipes": "",
        "validate": "qwen3.yaml",
        "plan": "qwen2-v6e --set tpu.capacity=spot",
        "schema": "--json",
    },
    "Serve a model": {
        "up": "qwen2-v6e --sandbox",
        "chat": "-m 'Why is the sky blue?'",
        "tunnel": "--local-port 8000",
        "restart": "--set serve.args.max-num-seqs=64",
        "models": "list",
        "stop": "qwen2-v6e",
        "down": "qwen2-v6e --force",
    },
    "See what happens": {
        "status": "--watch",
        "list": "--all-owners",
        "logs": "-f -n 20",
        "events": "qwen2-v6e",
        "ssh": "-- df -h",
        "cp": "data.json :data.json",
        "report": "-o report.txt",
    },
    "Mind the bill": {
        "cost": "--by day,label:team --csv",
        "extend": "2h",
        "gc": "--dry-run",
    },
    "Share with a team": {
        "expose": "--allow 203.0.113.0/24",
        "keys": "add ci --rate 600",
        "scale": "qwen2-service 0-4",
        "rollback": "qwen2-service",
        "attach": "qwen2-v6e",
        "export": "--recipe qwen2-v6e --format gke",
    },
    "Choose and measure": {
        "types": "v6e-4",
        "estimate": "qwen2-v6e --concurrency 64",
        "size": "Qwen/Qwen3-8B --rate 20 --target p95_ttft=500ms",
        "bench": "--rates 5,10 --target ttft=500ms",
        "bench compare": "tpu.json gpu.json",
    },
    "Run work": {
        "batch": "in.jsonl -o out.jsonl --recipe qwen2-v6e --tpus 2",
        "run": "train.py --tpu v5e-4 -- --epochs 3",
        "jobs": "list",
        "exec": "-- python client.py",
        "smoke": "qwen2-v6e -- pytest tests",
        "sandbox": "fault preempt qwen2-v6e",
    },
}
_OF_SUBCOMMANDS = {
    "models list": "",
    "models load": "Qwen/Qwen3-0.6B --as small --chips 1",
    "models unload": "small",
    "keys add": "ci --rate 600",
    "keys list": "",
    "keys revoke": "ci",
    "jobs list": "",
    "jobs logs": "-f",
    "jobs wait": "",
    "jobs result": "",
    "jobs cancel": "",
    "sandbox start": "",
    "sandbox stop": "",
    "sandbox add-tpu": "theirs --type v6e-1",
    "sandbox fault": "preempt qwen2-v6e",
    "sandbox clear": "stockout",
    "sandbox status": "",
}
EXAMPLES = {
    command: f"tpuctl {command} {words}".strip()
    for listed in (*GROUPS.values(), _OF_SUBCOMMANDS)
    for command, words in listed.items()
}
