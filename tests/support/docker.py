"""A real Docker engine and a registry of the test's own, and an image built from this machine's files."""

import json
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.support.tools import eventually, find_python, free_port, is_listening, need_program
from tests.support.wheels import GUEST

_NO_NETWORK_CHANGES = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]
_LEFT_OUT = re.compile(
    r"/(test|__pycache__|config-3[^/]*|idlelib|tkinter|ensurepip|site-packages/(?!pip\b)[^/]+)$"
)


class DockerEngine:
    def __init__(self):
        dockerd, registry = (
            need_program("dockerd", "docker.io"),
            need_program("docker-registry", "docker-registry"),
        )
        self._busybox = need_program("busybox", "busybox-static")
        self.folder = folder = Path(tempfile.mkdtemp(prefix="tpuctl-docker-"))
        folder.chmod(0o755)
        self.socket = folder / "docker.sock"
        port = free_port()
        self.registry = f"127.0.0.1:{port}"
        (folder / "daemon.json").write_text("{}")
        storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": self.registry}}
        (folder / "registry.yml").write_text(json.dumps(settings))
        places = [f"--{name}={folder / name}" for name in ("data-root", "exec-root", "pidfile")]
        engine = [dockerd, f"--host=unix://{self.socket}", f"--config-file={folder}/daemon.json", *places]
        private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "sh"]
        with (folder / "log").open("w") as log:
            self._processes = [
                subprocess.Popen([*private, *engine, *_NO_NETWORK_CHANGES], stdout=log, stderr=log),
                subprocess.Popen([registry, "serve", folder / "registry.yml"], stdout=log, stderr=log),
            ]
        eventually(lambda: self.socket.exists() and is_listening(port))

    def __call__(self, *args):
        argv = ["docker", "--host", f"unix://{self.socket}", *map(str, args)]
        return subprocess.run(argv, check=True, capture_output=True, text=True).stdout

    def beside(self, *argv):
        """The command, run among the engine's mounts, which the machine itself does not see."""
        return ["nsenter", "--mount", f"--target={self._processes[0].pid}", *map(str, argv)]

    def mount_memory(self, folder, *options):
        subprocess.run(self.beside("mount", "-t", "tmpfs", *options, "none", folder), check=True)

    def build_empty(self, name, path):
        """An image that runs this machine's own programs, given a mount of /usr."""
        archive = self.folder / "empty.tar"
        with tarfile.open(archive, "w") as tar:
            for link in ("bin", "lib", "lib64"):
                entry = tarfile.TarInfo(link)
                entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{link}"
                tar.addfile(entry)
            for folder in ("/tmp", "/var/tmp"):
                tar.add(folder, recursive=False)
        self("import", "--change", f"ENV PATH={path} USER=root", archive, name)

    def build(self, name):
        """Python, a shell, and the fake vllm and jax. Like vLLM's own image, it has an entrypoint."""
        program, prefix = find_python("3.10")
        library = prefix / "lib" / "python3.10"
        linked = subprocess.run(
            ["ldd", program, *library.glob("lib-dynload/*.so")], capture_output=True, text=True
        )
        archive = self.folder / "image.tar"
        with tarfile.open(archive, "w", dereference=True) as tar:
            found = map(Path, [program, *re.findall(r"(/\S+) \(0x", linked.stdout)])
            # ldd may spell one file in two ways, and Docker refuses a path that comes twice.
            for path in {one.parent.resolve() / one.name if ".." in one.parts else one for one in found}:
                tar.add(path)
            tar.add(library, filter=lambda entry: None if _LEFT_OUT.search(entry.name) else entry)
            tar.add(self._busybox, "bin/busybox")
            tar.add(GUEST / "jax.py", library / "jax.py")
            tar.add(
                GUEST / "fake_vllm.py",
                "usr/local/bin/vllm",
                filter=lambda entry: entry.replace(mode=0o755, deep=False),
            )
            links = {f"bin/{name}": "/bin/busybox" for name in ("sh", "cat", "false", "stat")}
            for link, target in {
                **links,
                "usr/bin/env": "/bin/busybox",
                "usr/local/bin/python3": program,
            }.items():
                entry = tarfile.TarInfo(link)
                entry.type, entry.linkname = tarfile.SYMTYPE, str(target)
                tar.addfile(entry)
        self("import", "--change", 'ENTRYPOINT ["/bin/false"]', archive, name)

    def close(self):
        if containers := self("ps", "--all", "--quiet").split():
            self("rm", "--force", *containers)
        for process in self._processes:
            process.terminate()
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
