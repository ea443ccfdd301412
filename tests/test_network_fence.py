"""The fence is checked without sending a packet towards anything that it forbids."""

import socket
import subprocess
import sys

import pytest
import requests

from tests.support.tools import need


def test_the_only_network_interface_is_loopback(fence):
    need(fence.has_namespace, "root on Linux, for a network namespace")
    routes = subprocess.run(["cat", "/proc/self/net/route"], capture_output=True, text=True).stdout

    assert "lo" in [name for _, name in socket.if_nameindex()]
    assert routes.splitlines()[1:] == []


@pytest.mark.parametrize("host", ["169.254.169.254", "metadata.google.internal", "tpu.googleapis.com"])
def test_python_processes_refuse_other_hosts(fence, host):
    announce_a_connect = f"import sys; sys.audit('socket.connect', None, ({host!r}, 80))"
    child = subprocess.run([sys.executable, "-c", announce_a_connect], capture_output=True, text=True)

    assert f"tests may not reach {host}" in child.stderr
    assert not fence.allows(host)


def test_the_proxy_passes_only_the_hosts_that_it_knows(fence):
    assert fence.allows("huggingface.co")
    assert not fence.allows("nothuggingface.co")
    with pytest.raises(requests.exceptions.ProxyError, match="Not allowed in tests"):
        requests.get("https://example.invalid")
