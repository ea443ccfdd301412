"""What a user's machine sends to a controller, for tests that run the controller's side alone."""

import json
import secrets

from tpuctl.plan.plan import Plan
from tpuctl.recipe.loader import from_text
from tpuctl.service.control import Control
from tpuctl.service.wanted import Revision
from tpuctl.state.service_report import Report

ZONES = ["us-east5-a", "us-east5-b", "us-east5-c"]


def recipe_of(service=None, tpu=None, **more):
    tpu = {"type": "v6e-1", "zones": ZONES, "capacity": "spot", **(tpu or {})}
    fields = {
        "name": "svc",
        "tpu": tpu,
        "serve": {"model": "org/model", "name": "m"},
        "service": service or {},
    }
    return from_text(json.dumps({**fields, **more}))


def make_folders(folder):
    for name in ("private", "proxy/sockets"):
        (folder / name).mkdir(parents=True)


class Commands:
    def __init__(self, home, clock, port=8000):
        self._control = Control(home, clock)
        self._port = port

    def __call__(self, verb, **details):
        return self._control.answer(verb, details)

    def up(self, recipe, restarts=False):
        revision = Revision.of(Plan.of(recipe))
        identity = {
            "id": "5e",
            "name": "svc",
            "owner": "ann",
            "project": "p",
            "sandbox": False,
            "port": self._port,
        }
        self(
            "set",
            identity=identity,
            revision=revision.model_dump(mode="json"),
            service=revision.effective["service"],
            token=secrets.token_hex(4),
            restarts=restarts,
            by="ann",
        )

    def scale(self, fewest, most=None):
        self("scale", replicas={"min": fewest, "max": fewest if most is None else most}, by="ann")

    def roll_back(self):
        self("roll_back", by="ann", token=secrets.token_hex(4))

    def report(self):
        return Report.model_validate(self("report")["report"])
