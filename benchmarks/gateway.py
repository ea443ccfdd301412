"""The gateway against no gateway, in front of a server that does nothing but stream."""

import contextlib
import hashlib
import http.client
import json
import ssl
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

from benchmarks.measuring import Figure, in_turns, new_user, start_server, timed
from benchmarks.streams import KEY, PATH, failed_streams, first_token
from tests.support import replica_server
from tests.support.tools import free_port
from tpuctl.agent.machine import allow_many_files
from tpuctl.deployment.serving import certificates


def figures() -> Iterator[Figure]:
    allow_many_files()
    with new_user() as cli, contextlib.ExitStack() as stack:
        server, private, public = free_port(), free_port(), free_port()
        certificate, key = certificates.generate("bench", ["127.0.0.1"], datetime.now(UTC))
        (cli.folder / "tls.pem").write_text(certificate + key)
        outside = {"bind": "127.0.0.1", "port": public, "tls": str(cli.folder / "tls.pem")}
        config = {
            "models": {"m": {"of": "m", "port": server, "routes": [PATH]}},
            "public": {**outside, "key_hashes": [hashlib.sha256(KEY.encode()).hexdigest()]},
            "server_key": None,
        }
        (cli.folder / "config.json").write_text(json.dumps(config))
        start_server(stack, server, sys.executable, "-P", replica_server.__file__, server, "-", "-")
        start_server(
            stack, private, sys.executable, "-m", "tpuctl.gateway", cli.folder / "config.json", private
        )
        tls = ssl.create_default_context(cadata=certificate)
        links = [
            http.client.HTTPConnection("127.0.0.1", server),
            http.client.HTTPConnection("127.0.0.1", private),
            http.client.HTTPSConnection("127.0.0.1", public, context=tls),
        ]
        direct, *through = in_turns(500, *(lambda link=link: first_token(link) for link in links))
        for side, seconds in zip(("through the tunnel's side", "over TLS"), through, strict=True):
            detail = f"{seconds * 1000:.2f} ms against {direct * 1000:.2f} ms"
            yield Figure(
                f"Gateway, added to the first token, {side}",
                (seconds - direct) * 1000,
                " ms",
                at_most=2,
                detail=detail,
            )
        failed: list[int] = []
        urls = [f"http://127.0.0.1:{server}", f"http://127.0.0.1:{private}", f"https://127.0.0.1:{public}"]
        direct, *through = in_turns(
            2,
            *(lambda url=url: timed(lambda: failed.append(failed_streams(url, tls))) for url in urls),
        )
        for side, seconds in zip(("", ", over TLS"), through, strict=True):
            yield Figure(
                f"Gateway, 1,000 streams{side}",
                seconds / direct,
                "x",
                detail=f"{seconds:.2f} s against {direct:.2f} s",
            )
        yield Figure("Gateway, streams that failed or lost a byte", sum(failed), "", at_most=0)
