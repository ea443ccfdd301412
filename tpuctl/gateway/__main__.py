"""`python -m tpuctl_gateway CONFIG PORT`."""

import asyncio
import sys
from pathlib import Path

from .private import Gateway


async def _main() -> None:
    await Gateway(Path(sys.argv[1])).run(int(sys.argv[2]))


asyncio.run(_main())
