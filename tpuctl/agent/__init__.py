"""Runs on the VM, shipped as a zip. Standard library, Python 3.10 and relative imports only."""
