"""Servers as a production site has them: passwords, TLS, replicas and Sentinels, all on loopback."""

import subprocess
from contextlib import suppress
from urllib.parse import quote

import redis

from duly.server.private import find_program
from support import free_port, until

PASSWORD, SENTINEL_PASSWORD = "p@ss/w?rd#1,;", "watch&word=2"


def certify(folder):
    """Write a certificate for 127.0.0.1 that is its own authority. Return it and its key."""
    folder.mkdir(exist_ok=True)
    certificate, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    return certificate, key


class Node:
    def __init__(self, folder, *lines, tls=None, password=PASSWORD, sentinel=False):
        self.port, self._folder, self._sentinel = free_port(), folder, sentinel
        folder.mkdir()
        lines = ["bind 127.0.0.1", f'requirepass "{password}"', *lines]
        if tls:
            lines += ["port 0", f"tls-port {self.port}", "tls-replication yes"]
            lines += [f"tls-{name}-file {tls[0]}" for name in ("cert", "ca-cert")]
            lines += [f"tls-key-file {tls[1]}", "tls-auth-clients no"]
        else:
            lines.append(f"port {self.port}")
        (folder / "server.conf").write_text("\n".join(lines))
        secure = {"ssl": True, "ssl_ca_certs": tls[0]} if tls else {}
        options = {"password": password, "protocol": 2, "retry": None, **secure}
        self.client = redis.Redis("127.0.0.1", self.port, **options)
        self.start()

    def start(self):
        command = [find_program(), "server.conf", *["--sentinel"] * self._sentinel]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        until(self._answers)

    def _answers(self):
        assert self.process.poll() is None
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Farm:
    """Starts servers, and ends them all."""

    def __init__(self, folder):
        self.folder, self.nodes = folder, []
        self.login = f":{quote(PASSWORD, safe='')}@"

    def node(self, *lines, **options):
        self.nodes.append(Node(self.folder / f"node{len(self.nodes)}", *lines, **options))
        return self.nodes[-1]

    def replicated(self, replicas, tls=None):
        """Return a primary and its replicas, once they are in step."""
        common = [f'masterauth "{PASSWORD}"', "repl-diskless-sync-delay 0", 'save ""']
        primary = self.node(*common, tls=tls)
        follow = f"replicaof 127.0.0.1 {primary.port}"
        others = [self.node(*common, follow, tls=tls) for _ in range(replicas)]
        until(
            lambda: (
                primary.client.pipeline(False).incr("x").wait(replicas, 99).execute()[1] == replicas
            )
        )
        return primary, *others

    def sentinels(self, primary, tls=None):
        """Return three Sentinels that watch `primary` as "main", once each knows all the rest."""
        lines = [
            f"sentinel monitor main 127.0.0.1 {primary.port} 2",
            f'sentinel auth-pass main "{PASSWORD}"',
            "sentinel down-after-milliseconds main 1500",
            "sentinel failover-timeout main 3000",
        ]
        options = {"tls": tls, "password": SENTINEL_PASSWORD, "sentinel": True}
        watchers = [self.node(*lines, **options) for _ in range(3)]
        for watcher in watchers:
            ask = watcher.client.sentinel_master
            until(
                lambda ask=ask: (
                    ask("main")["num-other-sentinels"] == 2 and ask("main")["num-slaves"]
                )
            )
        return watchers

    def close(self):
        for node in self.nodes:
            node.kill()
