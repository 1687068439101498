"""The bubblewrap command that shows a process its capsule, the system's programs, and no more."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from duly.capsules.settings import Sandbox
from duly.errors import Final

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Not all of /etc, which also holds the passwords of services.
_ETC = ("alternatives", "ld.so.cache", "localtime", "passwd", "group", "nsswitch.conf", "hosts")
_DNS_AND_TLS = (
    "resolv.conf",
    "ssl/certs",
    "ssl/cert.pem",
    "ca-certificates",
    "pki/ca-trust",
    "pki/tls/certs",
)


def wrapper(policy: Sandbox, folder: Path, root: Path, read_only: Iterable[Path] = ()) -> list[str]:
    """Return the words that go before a command. A later mount covers an earlier one."""
    if not (program := shutil.which("bwrap")):
        raise Final("A `sandbox` needs bubblewrap, on Linux: `apt-get install bubblewrap`.")
    words = [program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--share-net"] * policy.network
    words += _mounts("--ro-bind-try", [*_SYSTEM, *(f"/etc/{name}" for name in _ETC + _DNS_AND_TLS)])
    words += ["--proc", "/proc", "--dev", "/dev"]
    # The workspace is covered too, since it may lie under /usr.
    for empty in sorted({Path("/tmp"), Path.home(), root} - {Path("/")}):
        words += ["--tmpfs", str(empty)]
    words += _mounts("--ro-bind", {sys.base_prefix, sys.prefix} - {"/usr"})
    for option, listed in (("--ro-bind", policy.read), ("--bind", policy.write)):
        words += _mounts(option, (os.path.abspath(root / Path(x).expanduser()) for x in listed))
    # Whatever is listed, the workspace's secrets and the ledger's socket stay out of reach.
    words += ["--tmpfs", str(root / ".duly")]
    if (root / ".env").is_file():
        words += ["--ro-bind", os.devnull, str((root / ".env").resolve())]
    words += [*_mounts("--bind", [folder]), *_mounts("--ro-bind", read_only)]
    return [*words, "--chdir", str(folder), "--"]


def check_starts(words: list[str]) -> None:
    """Tell a sandbox that cannot start from work that fails."""
    done = subprocess.run(
        [*words, "/bin/sh", "-c", ":"], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise Final(
            f"The sandbox cannot start: {done.stderr.strip()}. Check that what it lists exists, and "
            "that this host or container allows user namespaces."
        )


def _mounts(option: str, paths: Iterable[Path | str]) -> list[str]:
    return [word for path in paths for word in (option, str(path), str(path))]
