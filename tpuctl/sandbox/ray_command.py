"""`ray` for hosts that share one machine: small, and on loopback alone."""

import importlib
import os
import sys

_SMALL = ["--num-cpus=1", "--object-store-memory=80000000"]


def main() -> None:
    # The VM's environment keeps Ray's processes on loopback, but would also keep a second host from joining.
    vars(importlib.import_module("ray._private.ray_constants"))["ENABLE_RAY_CLUSTER"] = True
    vars(importlib.import_module("ray._private.services"))["get_node_ip_address"] = lambda *_, **__: (
        "127.0.0.1"
    )
    # The hosts share the head's folder, where two that start at once would choose the same names.
    node = importlib.import_module("ray._private.node").Node
    node._prepare_socket_file = lambda _, path, default_prefix: (
        path or f"{os.environ['RAY_TMPDIR']}/{default_prefix}-{os.getpid()}"
    )
    sys.argv += _SMALL
    importlib.import_module("ray.scripts.scripts").main()


if __name__ == "__main__":
    main()
