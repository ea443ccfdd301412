"""One endpoint in front of the servers. It runs on the VM: Python 3.10 and aiohttp."""
