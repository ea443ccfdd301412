"""HAProxy's configuration for a service. Pure.

Paths are relative to HAProxy's folder, since a socket's whole path may not pass 100 bytes.
No text of a user's is in the configuration itself: the names of keys and models are in files beside it.
"""

import json
from collections.abc import Mapping
from http import HTTPStatus

from tpuctl.gateway import limits
from tpuctl.recipe.service import MOST_REPLICAS, MOST_SURGE
from tpuctl.state.record import NamedKey, Stored

CONFIG_FILE = "haproxy.cfg"
REPLICA_PEM = "replica.pem"  # the certificate and key that every replica shows
REPLICA_CA = "replica.crt"
REPLICA_HOST = "replica"  # the name in that certificate
METRICS_SOCKET = "sockets/metrics"
SLOTS = [f"r{number}" for number in range(1, MOST_REPLICAS + MOST_SURGE + 1)]
LONGEST_SILENCE = 3600  # of a replica, in one answer

_RETRIED_BYTES = 256 << 10  # a larger request cannot be sent a second time
# In a burst, handshakes queue up, and giving them up would only add more. Health checks find the dead.
_HANDSHAKE_SECONDS = 120
_TRUST = f"verify required ca-file {REPLICA_CA} verifyhost {REPLICA_HOST}"
_ERRORS = {
    400: ("The request is malformed, or its headers are too large.", "bad_request"),
    401: ("The API key is missing or wrong.", "invalid_api_key"),
    404: ("Only inference routes are served here.", "unknown_url"),
    408: ("The request took too long to arrive.", "request_timeout"),
    413: (f"The request is over {limits.BODY_BYTES >> 20} MiB.", "request_too_large"),
    429: ("This key has reached its rate limit.", "rate_limit_exceeded"),
    500: ("The service could not handle the request.", "internal_error"),
    502: ("The replica was lost before it answered.", "replica_lost"),
    503: ("No replica can answer now.", "model_unavailable"),
    504: ("The replica did not answer in time.", "timeout"),
}
_ERROR_HEADERS = {401: ["WWW-Authenticate: Bearer"], 429: ["Retry-After: 10"], 503: ["Retry-After: 30"]}


class Public(Stored):
    bind: str
    port: int
    tls: str  # the certificate and its key


class Front(Stored):
    """What clients see."""

    port: int  # on loopback, where the tunnel leads
    public: Public | None = None
    keys: list[NamedKey] = []
    models: list[str]
    routes: list[str]
    hold: int
    replica_key: str


class Backend(Stored):
    """A replica, as HAProxy knows it."""

    slot: str
    name: str
    address: str
    port: int
    is_draining: bool = False


def fixed_files(front: Front) -> dict[str, str]:
    """Return the files that HAProxy reads only when it starts or reloads, but for the configuration."""
    cards = [{"id": name, "object": "model", "created": 0, "owned_by": "tpuctl"} for name in front.models]
    files = {
        "models.json": json.dumps({"object": "list", "data": cards}),
        "routes.txt": "".join(f"{route}\n" for route in front.routes),
        "public.pem": front.public.tls if front.public else "",
    }
    return files | {f"{status}.http": _error(status, *words) for status, words in _ERRORS.items()}


def maps(front: Front, backends: Mapping[str, Backend]) -> dict[str, dict[str, str]]:
    """Return the tables that can be changed while HAProxy runs, by their files."""
    keys = front.keys if front.public else []
    return {
        "keys.map": {key.hash: key.name for key in keys},
        "rates.map": {key.hash: str(key.rate) for key in keys if key.rate},
        "names.map": {backend.slot: backend.name for backend in backends.values()},
    }


def render(front: Front, backends: Mapping[str, Backend]) -> str:
    taken = {backend.slot: backend for backend in backends.values()}
    clients = [_public(front.public) if front.public else "", _private(front)]
    return "\n".join(
        [_basics(), *clients, _replicas(front, taken), _links(front, taken), _waiting(front), _REST]
    )


def _error(status: int, message: str, code: str) -> str:
    """Return a whole reply in OpenAI's shape."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})
    headers = [
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        *_ERROR_HEADERS.get(status, []),
    ]
    return "\r\n".join([f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *headers, "", body])


def _basics() -> str:
    errors = "\n".join(f"  errorfile {status} {status}.http" for status in _ERRORS)
    return f"""\
global
  log stdout format raw local0 info
  fd-hard-limit 65536
  tune.bufsize {_RETRIED_BYTES}
  ssl-default-bind-options ssl-min-ver TLSv1.2

defaults
  mode http
  maxconn {limits.CONNECTIONS}
  option http-ignore-probes
  option abortonclose
  option http-no-delay
  option idle-close-on-response
  timeout http-request {limits.HEAD_SECONDS}s
  timeout http-keep-alive {limits.IDLE_SECONDS}s
  timeout client {limits.READ_SECONDS}s
  timeout connect 5s
  timeout server {LONGEST_SILENCE}s
{errors}
"""


def _public(public: Public) -> str:
    hashed = "sha2(256),hex,lower"
    return f"""\
frontend public
  bind {public.bind}:{public.port} ssl crt public.pem alpn http/1.1
{_LOGGING}
  http-request set-var(txn.hash) req.fhdr(x-api-key),{hashed}
  http-request set-var(txn.hash) http_auth_bearer,{hashed}
  http-request set-var(txn.key) var(txn.hash),map(keys.map)
  http-request deny deny_status 401 unless {{ var(txn.key) -m found }}
  http-request deny deny_status 400 if {{ req.fhdr_cnt gt {limits.HEADERS} }}
  http-request deny deny_status 400 if {{ req.hdrs -m reg '(?m)^[^\\n]{{{limits.HEADER_BYTES + 2}}}' }}
{_ROUTES}
  http-request track-sc0 var(txn.hash) table usage if inference
  http-request set-var(txn.rate) var(txn.hash),map_str_int(rates.map,0)
  acl is_limited var(txn.rate) -m int gt 0
  http-request deny deny_status 429 if inference is_limited {{ sc0_gpc0_rate,sub(txn.rate) ge 0 }}
  http-request sc-inc-gpc0(0) if inference
{_FORWARDING}
"""


def _private(front: Front) -> str:
    return f"""\
frontend private
  bind 127.0.0.1:{front.port}
{_LOGGING}
{_ROUTES}
{_FORWARDING}
"""


# Nothing that a client has written is logged: the route is one of a fixed list.
_ENTRY = (
    "%[date,utime(%Y-%m-%dT%H:%M:%SZ)] client=%ci key=%[var(txn.key)] route=%[var(txn.route)] status=%ST "
    "replica=%[srv_name,map(names.map,-)] first_byte_ms=%Tr total_ms=%Ta bytes=%B retries=%rc ended=%ts"
)
_LOGGING = f'  log global\n  log-format "{_ENTRY}"'

# Monitoring and a look at the models wake no TPU.
_ROUTES = f"""\
  acl serves nbsrv(replicas) gt 0
  http-request set-var(txn.route) path if METH_POST {{ path -m str -f routes.txt }}
  http-request set-var(txn.is_inference) bool(1) if {{ var(txn.route) -m found }}
  acl inference var(txn.is_inference) -m found
  http-request set-var(txn.route) path if METH_GET {{ path /health /metrics /v1/models }}
  http-request set-var(txn.route) str(/v1/models/) if METH_GET {{ path_beg /v1/models/ }}
  http-request deny deny_status 404 unless {{ var(txn.route) -m found }}
  http-request deny deny_status 413 if {{ req.hdr_val(content-length) gt {limits.BODY_BYTES} }}
  http-request return status 200 if {{ path /health }} serves
  http-request return content-type application/json file models.json if {{ path /v1/models }} !serves
  http-request deny deny_status 503 if !inference !{{ path /metrics }} !serves"""

_FORWARDING = f"""\
  http-request wait-for-body time {limits.BODY_SECONDS}s if inference
  use_backend metrics if {{ path /metrics }}
  use_backend waiting unless serves
  default_backend replicas"""

# A conversation is known by its start: the first message, and the next if the first is a system prompt.
_CONVERSATION = """\
  http-request set-var(txn.role) req.body,json_query('$.messages[0].role')
  acl is_chat var(txn.role) -m found
  acl has_a_system_prompt var(txn.role) -m str system developer
  http-request set-var(txn.start) req.body,json_query('$.messages[0].content'),xxh3 if is_chat
  http-request set-var(txn.start) req.body,json_query('$.messages[0].content[0].text'),xxh3 if is_chat
  http-request set-var(txn.next) req.body,json_query('$.messages[1].content'),xxh3 if has_a_system_prompt
  acl has_parts var(txn.next) -m found
  http-request set-var(txn.next) req.body,json_query('$.messages[1].content[0].text'),xxh3 \
if has_a_system_prompt !has_parts
  http-request set-var(txn.start) req.body,json_query('$.prompt'),bytes(0,1024),xxh3 unless is_chat
  http-request set-var-fmt(txn.conversation) %[var(txn.start)]%[var(txn.next)]
  http-request set-var(txn.conversation) uuid unless { var(txn.start) -m found }"""


def _replicas(front: Front, taken: Mapping[str, Backend]) -> str:
    servers = "\n".join(
        f"  server {slot} unix@sockets/{slot} track links/{slot} weight {weight_of(taken.get(slot))}"
        for slot in SLOTS
    )
    return f"""\
backend replicas
{_CONVERSATION}
  balance hash var(txn.conversation)
  hash-type consistent sdbm avalanche
  hash-balance-factor 150
  http-request set-header Authorization "Bearer {front.replica_key}"
  http-request del-header X-Api-Key
  http-reuse always
  timeout connect {_HANDSHAKE_SECONDS}s
  retries 4
  retry-on conn-failure empty-response 503
  option redispatch 1
  default-server ssl {_TRUST}
{servers}
"""


def weight_of(backend: Backend | None) -> int:
    """Return a server's weight. At 0 it gets no new request; more points on the ring spread the rest."""
    return 0 if backend and backend.is_draining else 16


def _links(front: Front, taken: Mapping[str, Backend]) -> str:
    """Carry the connections to the replicas, and cut those of one that fails its health checks.

    Cutting them in the backend above would cut their clients too. From here it only sees a server hang up,
    and sends each request that has had no byte to another.
    """
    binds = "\n".join(f"  bind unix@sockets/{slot} name {slot}" for slot in SLOTS)
    places = {slot: f"{backend.address}:{backend.port}" for slot, backend in taken.items()}
    servers = "\n".join(f"  server {slot} {places.get(slot, '127.0.0.1:1 disabled')}" for slot in SLOTS)
    return f"""\
listen links
  mode tcp
  maxconn {3 * limits.CONNECTIONS}
{binds}
  timeout client {2 * LONGEST_SILENCE}s
  timeout server {2 * LONGEST_SILENCE}s
  timeout server-fin 5s
  retries 0
  use-server %[so_name] if TRUE
  option httpchk
  http-check send meth GET uri /health hdr Authorization "Bearer {front.replica_key}"
  timeout check 6s
  default-server weight 0 check check-ssl {_TRUST}
  default-server inter 5s fastinter 1s downinter 1s fall 3 rise 1
  default-server observe layer4 error-limit 2 on-error fail-check on-marked-down shutdown-sessions
{servers}
"""


def _waiting(front: Front) -> str:
    """Hold requests while no replica serves.

    Each knocks at the door once a second, and the door refuses the handshake until a replica is up.
    Nothing of a request is sent before that, so one of any size can wait, and it needs no other process.
    """
    return f"""\
backend waiting
  retries {front.hold}
  retry-on conn-failure
  http-reuse never
  option http-server-close
  server door unix@sockets/door ssl verify none

frontend door
  bind unix@sockets/door ssl crt {REPLICA_PEM}
  timeout client {LONGEST_SILENCE}s
  tcp-request connection reject unless {{ nbsrv(replicas) gt 0 }}
  http-request wait-for-body time {limits.BODY_SECONDS}s
  default_backend replicas
"""


_REST = f"""\
backend metrics
  retries 0
  timeout server 30s
  http-request del-header Authorization
  http-request del-header X-Api-Key
  server loop unix@{METRICS_SOCKET}

backend usage
  stick-table type string len 65 size 10k store gpc0,gpc0_rate(1m)
"""
