"""Text that a careless shell would change or run."""

import random

_PIECES = [
    *"'\"\\`$;&|<>(){}[]*?!#~=%- \t\n\r\x1b\x7fé\u2028😀",
    "$HOME", "${PATH}", "'\\''", "\\\n", "--host", "\nEND\n",
]  # fmt: skip


def awkward_texts(canary, count=100):
    """The same each time. If any of them is run, the canary file exists."""
    chance = random.Random(4)
    pieces = [
        *_PIECES,
        *(form.format(f"touch {canary}") for form in ("$({})", "`{}`", ";{};", "';{};'", "\n{}\n")),
    ]
    return ["".join(chance.choices(pieces, k=chance.randrange(12))) for _ in range(count)]


def as_sets(texts):
    return [f"--set=env.TEXT{number}={text}" for number, text in enumerate(texts)]


def in_env(env, texts):
    return [env[f"TEXT{number}"] for number in range(len(texts))]
