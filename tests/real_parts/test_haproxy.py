"""A service's data path, on the real HAProxy."""

import contextlib
import signal
import socket
import ssl
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import requests

from tests.support.haproxy import CHAT, KEY, RunningProxy
from tests.support.replica_server import chunk
from tests.support.services import recipe_of
from tests.support.tools import eventually, free_port
from tpuctl.deployment.serving import certificates
from tpuctl.errors import ServerError
from tpuctl.service import proxy_config
from tpuctl.service.proxy_config import REPLICA_HOST


@pytest.fixture
def front():
    with contextlib.closing(RunningProxy()) as running:
        yield running


@pytest.fixture
def pool():
    with ThreadPoolExecutor(40) as threads:
        yield threads


def error_of(reply):
    assert reply.headers["Content-Type"] == "application/json"
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
    return reply.status_code, reply.json()["error"]["code"]


def whole(tokens):
    return b"".join(map(chunk, range(tokens)))


def test_only_inference_with_a_key_passes_and_every_refusal_is_in_openais_shape(front):
    front.add("a")
    for key in (None, "wrong", KEY.upper(), f"{KEY} x"):
        for method, path in (("POST", CHAT), ("GET", "/health"), ("GET", "/metrics"), ("GET", "/nothing")):
            assert error_of(front.request(method, path, key)) == (401, "invalid_api_key")
    for method, path in (
        ("POST", "/v1/load_lora_adapter"),
        ("POST", "/sleep"),
        ("POST", "/tpuctl/reload"),
        ("GET", CHAT),
        ("DELETE", "/v1/models"),
        ("POST", "/metrics"),
        ("POST", f"{CHAT}/x"),
    ):
        assert error_of(front.request(method, path)) == (404, "unknown_url")
    assert error_of(front.request("POST", CHAT, headers={"X-Long": "x" * 8200})) == (400, "bad_request")
    many = {f"X-{number}": "x" for number in range(70)}
    assert error_of(front.request("POST", CHAT, headers=many)) == (400, "bad_request")
    tls = ssl.create_default_context(cafile=front.trusted)
    with tls.wrap_socket(
        socket.create_connection(("127.0.0.1", front.port)), server_hostname="127.0.0.1"
    ) as link:
        head = (
            f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {KEY}\r\nContent-Length: {(16 << 20) + 1}\r\n\r\n"
        )
        link.sendall(head.encode())
        assert link.recv(1000).startswith(b"HTTP/1.1 413")

    by_header = front.request("POST", CHAT, None, {"X-Api-Key": KEY}, json={"pad": "x" * (15 << 20)})
    assert (by_header.content, int(by_header.headers["X-Bytes"]) > 15 << 20) == (whole(1), True)
    assert "x-api-key" not in by_header.headers["X-Saw"].lower()  # a client's key goes no further
    assert front.request("GET", "/health").status_code == 200
    assert requests.post(f"http://127.0.0.1:{front.private_port}{CHAT}", json={}).content == whole(1)


def test_a_key_is_limited_counted_and_revoked_and_the_log_has_no_prompt(front):
    front.add("a")
    front.expose({"default": KEY, "ann": "anns-key"}, rates={"ann": 3})
    replies = [front.chat("anns-key", messages=[{"role": "user", "content": "a-secret"}]) for _ in range(6)]
    assert [reply.status_code for reply in replies] == [200] * 3 + [429] * 3
    assert error_of(replies[-1]) == (429, "rate_limit_exceeded")
    assert replies[-1].headers["Retry-After"].isdecimal()
    assert all(front.chat().ok for _ in range(5))
    assert front.request("GET", "/v1/models?a-secret", "anns-key").ok
    front.request("GET", "/a-secret")
    assert front.commands.report().key_requests == {"default": 5, "ann": 3}

    under_way = front.chat(stream=True, max_tokens=20, pause=0.05)
    front.expose({"ann": "anns-key"})
    assert error_of(front.chat()) == (401, "invalid_api_key")
    assert front.chat("anns-key").ok
    assert under_way.content == whole(20)
    front.expose({})
    front.expose({"ann": "a-new-key"})
    assert front.commands.report().key_requests == {"ann": 0}

    log = front.log.read_text()
    assert f"key=ann route={CHAT} status=200 replica=svc-a " in log
    assert not any(
        private in log for private in ("a-secret", KEY, "anns-key", front.home.wanted().replica_key)
    )


def test_turns_of_a_conversation_stay_on_one_replica_and_conversations_spread(front, pool):
    front.add("a", "b", "c", "d")
    system = {"role": "system", "content": "The same for all."}

    def replicas_of(opening):
        turns = [{"role": role, "content": f"{role} {n}"} for n in range(3) for role in ("assistant", "user")]
        return {front.name_of(front.chat(messages=[*opening, *turns[:length]])) for length in (0, 2, 6)}

    for opening in (
        lambda text: [{"role": "user", "content": text}],
        lambda text: [system, {"role": "user", "content": text}],
        lambda text: [system, {"role": "user", "content": [{"type": "text", "text": text}]}],
    ):
        found = [replicas_of(opening(f"Question {number}")) for number in range(16)]
        assert {len(replicas) for replicas in found} == {1}
        assert len(set().union(*found)) >= 3

    # One conversation's worth of load may not pile up on its replica.
    same = [{"role": "user", "content": "One for all."}]
    streams = [front.chat(stream=True, messages=same, max_tokens=1000, pause=0.1) for _ in range(24)]
    assert max(Counter(map(front.name_of, streams)).values()) <= 1.5 * 24 / 4
    for stream in streams:
        stream.close()
    eventually(lambda: not front.proxy.traffic().requests.total())


def test_at_zero_requests_of_any_size_are_held_until_a_replica_is_up(front, pool):
    front.start_replica("a")
    assert [model["id"] for model in front.request("GET", "/v1/models").json()["data"]] == ["m"]
    assert error_of(front.request("GET", "/health")) == (503, "model_unavailable")
    assert front.chat("wrong").status_code == 401
    assert not front.commands.report().under_way and not any(
        counters["forwarded"] for counters in front.proxy.traffic().counters.values()
    )

    with pytest.raises(requests.Timeout):
        front.chat(timeout=0.5)
    eventually(lambda: not front.proxy.traffic().held)
    waiting = [pool.submit(front.chat, pad="x" * size, max_tokens=3) for size in (1, 1, 200_000, 3_000_000)]
    eventually(lambda: front.proxy.traffic().held == 4)
    front.add("a")
    assert [reply.result().content for reply in waiting] == [whole(3)] * 4


def test_the_hold_is_bounded(front):
    front.commands.up(recipe_of({"hold": "2s"}))
    reply = front.chat()
    assert error_of(reply) == (503, "model_unavailable")
    assert reply.headers["Retry-After"].isdecimal()
    eventually(lambda: "retries=2" in front.log.read_text())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_request_that_has_had_no_byte_goes_to_another_replica(front, pool, number):
    front.add("a", "b")
    waiting = [pool.submit(front.chat, delay=3, pad="x" * 200_000, max_tokens=2) for _ in range(12)]
    eventually(lambda: front.proxy.traffic().requests.total() == 12)
    assert front.proxy.traffic().requests["a"]
    front.signal("a", number)
    later = [pool.submit(front.chat, max_tokens=2) for _ in range(12)]
    assert {(front.name_of(reply.result()), reply.result().content) for reply in waiting + later} == {
        ("b", whole(2))
    }
    eventually(lambda: front.proxy.traffic().healthy == {"b"})


def test_a_drain_counts_the_answers_of_the_process_before_a_reload_and_cuts_none(front):
    front.add("a")
    long = front.chat(stream=True, max_tokens=60, pause=0.05)
    front.port = free_port()
    front.expose({"default": KEY})
    front.add("b")
    front.proxy.drain("a")
    assert {front.name_of(front.chat()) for _ in range(8)} == {"b"}
    assert long.content == whole(60)
    eventually(lambda: not front.proxy.traffic().requests["a"])

    endless = front.chat(stream=True, max_tokens=100_000, pause=0.05)
    front.commands.up(recipe_of({"hold": "7s"}))
    assert len(front.proxy.traffic().counters) > 1
    assert front.proxy.traffic().requests["b"] == 1
    endless.close()
    eventually(lambda: front.request("GET", "/v1/models").json()["cancelled"] == 1)


def test_after_its_own_restart_it_has_the_same_replicas_and_keys(front):
    front.add("a", "b")
    front.proxy.drain("a")
    front.kill()
    front.expose({"ann": "anns-key"})  # while it is down
    front.start()
    assert {front.name_of(front.chat("anns-key")) for _ in range(8)} == {"b"}
    assert front.chat().status_code == 401


def test_a_port_that_is_taken_changes_nothing(front):
    front.add("a")
    with socket.create_server(("127.0.0.1", free_port())) as taken, pytest.raises(ServerError) as refusal:
        front.expose({"default": KEY}, port=taken.getsockname()[1])
    assert "The port may be taken" in refusal.value.hint
    assert front.home.wanted().exposure.port == front.port
    assert front.chat().ok


def test_another_machine_at_a_replicas_address_gets_no_request(front):
    pem = front.folder / "other.pem"
    pem.write_text("".join(certificates.generate(REPLICA_HOST, [], datetime.now(UTC))))
    front.add("stranger", pem=pem)
    front.add("a")
    assert {front.name_of(front.chat()) for _ in range(10)} == {"a"}


def test_an_upgraded_tpuctls_configuration_is_loaded_and_one_that_is_refused_changes_nothing(
    front, monkeypatch
):
    front.add("a")
    monkeypatch.setitem(proxy_config._ERRORS, 401, ("In other words.", "invalid_api_key"))
    front.commands.up(recipe_of())
    assert front.chat("wrong").json()["error"]["message"] == "In other words."
    monkeypatch.setattr(proxy_config, "_REST", "no such section")
    with pytest.raises(ServerError, match="serves on without it"):
        front.commands.up(recipe_of())
    front.proxy.sync()
    front.kill()
    front.start()
    assert front.chat().ok
