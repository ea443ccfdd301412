"""Numbers of bytes, as progress lines word them."""

GIB = 1 << 30


def in_units(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / (1 << 20):.0f} MiB"


def fraction(done: int, total: int) -> str:
    return f"download {done * 100 // max(total, 1)}% of {in_units(total)}"
