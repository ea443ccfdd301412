"""A proxy command: `relay.py HOST PORT` joins its stdin and stdout to that port."""

import os
import select
import socket
import sys

os.set_blocking(0, False)  # as gcloud's IAP tunnel does
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as link:
    while True:
        if link in select.select([link, 0], [], [])[0]:
            data = link.recv(1 << 16)
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            data = os.read(0, 1 << 16)
            link.sendall(data)
        if not data:
            break
