"""Runs one real tpuctl command in a process of its own, and sends it SIGKILL at its Nth effect."""

import http.client
import itertools
import multiprocessing
import os
import signal
import sys
from datetime import timedelta

import paramiko

from tpuctl.cli.main import main
from tpuctl.deployment.tpu import removal

# Replacing a file, opening a connection, starting a helper, and a request being sent but not yet answered.
EFFECTS = ("os.rename", "socket.connect", "subprocess.Popen", "campaign.sent")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "huggingface_hub.hf_api"])


def command(cli, *args, kill_at=None, code=0):
    """Run a command as this user, and return its exit status."""
    output = cli.folder / "output"
    process = FORKS.Process(target=run, args=(args, cli.env, output, kill_at))
    process.start()
    process.join()
    assert kill_at or process.exitcode == code, output.read_text()
    return process.exitcode


def announce_sending(owner, method):
    original = getattr(owner, method)

    def announced(*args, **how):
        sys.audit("campaign.sent")
        return original(*args, **how)

    setattr(owner, method, announced)


def run(args, env, output, kill_at):
    os.environ.update(env)
    log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    removal.SETTLE_TIME = timedelta(seconds=2)  # five minutes in a release; nothing arrives late on loopback
    announce_sending(http.client.HTTPConnection, "getresponse")
    announce_sending(paramiko.Channel, "exec_command")
    announce_sending(paramiko.Channel, "close")
    effects = itertools.count(1)

    def count(event, _):
        if event in EFFECTS and next(effects) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    sys.argv = ["tpuctl", *map(str, args)]
    main()
