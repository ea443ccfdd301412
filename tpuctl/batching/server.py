"""A place that answers rows, as both the batch's loop and the thread that looks after it see it."""

import threading
from dataclasses import dataclass, field

from tpuctl.client.endpoint import Http
from tpuctl.errors import TpuctlError


@dataclass(eq=False)
class Server:
    name: str
    is_kept: bool = True  # a thread looks after it, and says when there is no more point in waiting

    # Set by that thread.
    http: Http | None = None  # while it is ready
    failure: TpuctlError | None = None  # why it will not come back

    # Set by the loop.
    is_down: bool = False
    is_hung: bool = False  # it says that it is up, and does no work. The thread clears this
    released: threading.Event = field(default_factory=threading.Event)  # no work is left for it

    @property
    def is_fine(self) -> bool:
        return bool(self.http) and not (self.is_down or self.is_hung)
