"""Tiny packages for the installers to install."""

import zipfile
from pathlib import Path

GUEST = Path(__file__).parent / "guest"


def make_wheel(folder, name, version, modules, scripts=(), requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        **modules,
        f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/entry_points.txt": "\n".join(["[console_scripts]", *scripts]),
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(
        f"{file},,\n" for file in [*files, f"{stem}.dist-info/RECORD"]
    )
    folder.mkdir(exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def guest_modules():
    return {name: (GUEST / name).read_text() for name in ("fake_vllm.py", "jax.py")}
