"""Connections, keys, files and the tunnel. The only package that imports paramiko."""
