"""The limits on a client on another machine, also of a service. docs/models.md states these."""

HEADER_BYTES = 8190
HEADERS = 64
BODY_BYTES = 16 << 20
CONNECTIONS = 4096
HEAD_SECONDS = 10
BODY_SECONDS = 30
READ_SECONDS = 60
IDLE_SECONDS = 75
