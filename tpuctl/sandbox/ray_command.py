"""`ray` for hosts that share one machine: small, and on loopback alone."""

import importlib
import sys

_SMALL = ["--num-cpus=1", "--object-store-memory=80000000"]


def main() -> None:
    # The VM's environment keeps Ray's processes on loopback, but would also keep a second host from joining.
    vars(importlib.import_module("ray._private.ray_constants"))["ENABLE_RAY_CLUSTER"] = True
    vars(importlib.import_module("ray._private.services"))["get_node_ip_address"] = lambda *_, **__: (
        "127.0.0.1"
    )
    sys.argv += _SMALL
    importlib.import_module("ray.scripts.scripts").main()


if __name__ == "__main__":
    main()
