import contextlib
import json
import socket
import struct

import pytest
import requests

from tests.support.gateway import KEY, GatewayUnderTest
from tests.support.tools import eventually
from tpuctl.deployment.serving.expose import hashed
from tpuctl.gateway import limits
from tpuctl.gateway.keys import Keys
from tpuctl.gateway.replies import Refusal

CHAT = "/v1/chat/completions"
OTHER_ROUTES = [
    "/", "/invocations", "/metrics", "/docs", "/openapi.json", "/models/load", "/models/unload",
    "/v1/load_lora_adapter", "/tpuctl/reload", "/v1/completions/%2e%2e/load_lora_adapter", "//v1/completions",
    "/v1/unload_lora_adapter", "/sleep", "/wake_up", "/start_profile", "/pause", "/update_weights",
    "/collective_rpc", "/reset_prefix_cache", "/scale_elastic_ep", "/server_info", "/abort_requests",
    "/inference/v1/abort_requests", "/v1/chat/completions/render", "/v1/responses/a%2f..%2f..%2fsleep",
    "/v1/responses/a%3f/cancel", "/v1/responses/a/cancel/b",
]  # fmt: skip


@pytest.fixture
def gateway(tmp_path):
    with contextlib.closing(GatewayUnderTest(tmp_path)) as gateway:
        yield gateway


def head(length, more=""):
    start = f"POST {CHAT} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {KEY}\r\n"
    return f"{start}{more}Content-Length: {length}\r\n\r\n".encode()


def until_closed(client):
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := client.recv(1 << 16):
            received += data
    return received


@pytest.mark.parametrize("side", ["private", "public"])
def test_the_model_chooses_the_server(gateway, side):
    ask = getattr(gateway, side)

    assert {
        name: ask("POST", CHAT, json={"model": name}).json()["port"] for name in gateway.ports
    } == gateway.ports
    assert [model["id"] for model in ask("GET", "/v1/models").json()["data"]] == ["a", "org/b"]
    assert ask("GET", "/v1/models/org/b").json()["id"] == "org/b"
    unknown = ask("POST", CHAT, json={"model": "c"})
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
    assert {ask("POST", CHAT, data=body).status_code for body in ("{}", "[]", "{", "[" * 10**5)} == {400}


@pytest.mark.parametrize("side", ["private", "public"])
def test_a_stream_is_not_held_back_and_hanging_up_cancels_it(gateway, side):
    reply = getattr(gateway, side)("POST", CHAT, json={"model": "a", "stream": True}, stream=True)
    lines = reply.iter_lines(chunk_size=None)

    assert next(lines) == b"first"
    assert gateway.configure()["running"] == {"a": 1}
    lines.close()
    reply.close()
    assert gateway.cancelled.wait(60)
    eventually(lambda: gateway.configure()["running"] == {"a": 0})


def test_a_named_key_is_counted_and_limited_and_the_others_are_not(gateway):
    gateway.configure(keys=(KEY, "slow-key"), rates={"slow-key": 2})
    replies = [gateway.public("POST", CHAT, "slow-key", json={"model": "a"}) for _ in range(3)]

    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert replies[-1].json()["error"]["code"] == "rate_limit_exceeded"
    assert gateway.public("GET", "/v1/models", "slow-key").ok
    assert all(gateway.public("POST", CHAT, json={"model": "a"}).ok for _ in range(3))
    assert gateway.configure()["requests"] == {hashed("slow-key"): 2, hashed(KEY): 3}


def test_a_limited_key_is_told_when_its_oldest_request_stops_counting():
    now = [0.0]
    keys = Keys(lambda: now[0])
    keys.configure({"key_hashes": ["h"], "keys": [{"hash": "h", "rate": 2}]})
    for now[0] in (0, 20):
        keys.admit("h")
    with pytest.raises(Refusal) as refused:
        keys.admit("h")
    assert refused.value.response.headers["Retry-After"] == "41"
    now[0] += 41
    keys.admit("h")
    assert keys.requests == {"h": 3}


def test_counting_classifying_and_ranking_are_open_to_other_machines(gateway):
    paths = ["/v1/messages/count_tokens", "/tokenize", "/classify", "/pooling", "/v2/rerank", "/v2/embed"]
    ports = [gateway.public("POST", path, json={"model": "org/b"}).json()["port"] for path in paths]

    assert (set(ports), [path for path, _ in gateway.seen]) == ({gateway.ports["org/b"]}, paths)


@pytest.mark.parametrize("side", ["private", "public"])
def test_a_form_chooses_its_server_too(gateway, side):
    form = {"file": ("model", b"\xff" * 1000), "model": (None, "org/b", "text/plain")}
    reply = getattr(gateway, side)("POST", "/v1/audio/transcriptions", files=form)

    assert reply.json()["port"] == gateway.ports["org/b"]


@pytest.mark.parametrize("side", ["private", "public"])
def test_a_stored_response_is_found_on_the_server_that_has_it(gateway, side):
    ask = getattr(gateway, side)
    for port in gateway.ports.values():
        streamed = f"/v1/responses/resp_{port}?stream=true&starting_after=3"
        assert ask("GET", streamed).json() == {"port": port}
        assert gateway.seen[-1][0] == streamed
        assert ask("POST", f"/v1/responses/resp_{port}/cancel").json() == {"port": port}
    unknown = ask("GET", "/v1/responses/resp_0")
    assert (unknown.status_code, unknown.json()["error"]["param"]) == (404, "response_id")

    gateway.ports["a"] = 1
    gateway.configure()
    assert ask("GET", "/v1/responses/resp_0").status_code == 503


def test_a_stream_outlives_its_route_and_its_key(gateway):
    lines = gateway.public("POST", CHAT, json={"model": "a", "stream": True}, stream=True).iter_lines(None)
    next(lines)
    del gateway.ports["a"]
    gateway.configure(keys=["new"])

    assert gateway.public("POST", CHAT, json={"model": "a"}).status_code == 401
    assert gateway.public("POST", CHAT, key="new", json={"model": "a"}).status_code == 404
    gateway.may_end.set()
    assert list(lines) == [b"last"]


def test_a_server_that_fails_does_not_look_well(gateway):
    lines = gateway.private(
        "POST", CHAT, json={"model": "a", "stream": 1, "crash": 1}, stream=True
    ).iter_lines(None)
    next(lines)
    gateway.may_end.set()
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        next(lines)
    assert gateway.private("GET", "/health").status_code == 200

    gateway.ports["a"] = 1
    gateway.configure()
    assert gateway.private("POST", CHAT, json={"model": "a"}).status_code == 503
    assert gateway.private("GET", "/health").status_code == 503


def test_a_reset_is_passed_on_where_only_the_connection_marks_the_end(gateway):
    with socket.create_server(("127.0.0.1", 0)) as server:
        gateway.ports["a"] = server.getsockname()[1]
        gateway.configure()
        body = b'{"model": "a"}'
        with socket.create_connection(("127.0.0.1", gateway.private_port), 60) as client:
            client.sendall(head(len(body)).replace(b"HTTP/1.1", b"HTTP/1.0") + body)
            with server.accept()[0] as served:
                served.recv(1 << 16)
                served.sendall(b"HTTP/1.0 200 OK\r\n\r\nhalf")
                assert any(data.endswith(b"half") for data in iter(lambda: client.recv(1 << 16), b""))
                served.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

            with pytest.raises(ConnectionResetError):
                client.recv(1)


def test_metrics_are_joined(gateway):
    first, *samples = gateway.private("GET", "/metrics").text.splitlines()

    assert (first, set(samples)) == (
        "# TYPE vllm:x gauge",
        {f'vllm:x{{m="{port}"}} 1' for port in gateway.ports.values()},
    )


def test_every_route_needs_the_key_and_only_inference_passes(gateway):
    for path in [*OTHER_ROUTES, "/health", "/v1/models", CHAT]:
        for method, key in (("GET", None), ("POST", None), ("OPTIONS", None), ("POST", "wrong")):
            assert gateway.public(method, path, key, json={"model": "a"}).status_code == 401
    for path in OTHER_ROUTES:
        assert {
            gateway.public(method, path, json={"model": "a"}).status_code for method in ("GET", "POST")
        } == {404}

    assert gateway.seen == []


def test_the_server_gets_its_own_key_and_no_query(gateway):
    gateway.configure(server_key="inner")
    gateway.public("POST", f"{CHAT}?x=1", None, {"X-Api-Key": KEY}, json={"model": "a"})

    ((path, headers),) = gateway.seen
    assert (path, headers["Authorization"], KEY in str(headers)) == (CHAT, "Bearer inner", False)
    assert gateway.private("GET", "/v1/models").status_code == 401


def test_sizes_are_limited(gateway):
    many = {f"X-{number}": "1" for number in range(limits.HEADERS)}
    chunks = (bytes(1 << 20) for _ in range(17))

    assert gateway.public("GET", "/health", headers={"X": "x" * 9000}).status_code == 400
    assert gateway.public("GET", "/health", headers=many).status_code == 400
    assert gateway.public("POST", CHAT, data=chunks).status_code == 413
    with gateway.connect() as client:
        client.sendall(head(limits.BODY_BYTES + 1, "Expect: 100-continue\r\n"))
        assert client.recv(12) == b"HTTP/1.1 413"


FLOOD = json.dumps({"model": "a", "stream": True, "flood": 1 << 20}).encode()


@pytest.mark.parametrize(
    ("limit", "sent"),
    [
        ("HEAD_SECONDS", b"GET /health HTTP/1.1\r\nHo"),
        ("BODY_SECONDS", head(10) + b"{"),
        ("IDLE_SECONDS", head(2) + b"{}GET /he"),
        ("READ_SECONDS", head(len(FLOOD)) + FLOOD),
    ],
)
def test_a_slow_client_is_dropped(gateway, monkeypatch, limit, sent):
    for name in ("HEAD_SECONDS", "BODY_SECONDS", "IDLE_SECONDS", "READ_SECONDS"):
        monkeypatch.setattr(limits, name, 1 if name == limit else 1000)
    with gateway.connect() as client:
        client.sendall(sent)
        assert limit != "READ_SECONDS" or gateway.cancelled.wait(60)
        assert b"last" not in until_closed(client)


def test_idle_strangers_make_room_for_a_client(gateway, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 3)
    strangers = [gateway.connect() for _ in range(3)]

    assert gateway.public("GET", "/health").status_code == 200
    assert until_closed(strangers[0]) == b""
