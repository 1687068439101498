"""What DULY_REDIS_URL can say, and what a wrong one is told."""

import signal
import ssl

import pytest
from celery import Celery

from duly.celery import urls
from duly.errors import Unavailable, UsageError
from duly.ledger import Connection
from duly.ledger.address import parse
from hosts.servers import certify
from support import free_port


def test_one_url_names_sentinels_passwords_and_tls():
    address = parse(
        "rediss+sentinel://me:p%40ss@a,b:1,[::1]:2/main/3?replicas=1&sentinel_password=x%26y"
    )
    assert address.hosts == (("a", 26379), ("b", 1), ("::1", 2))
    assert (address.primary, address.db, address.replicas) == ("main", 3, 1)
    assert address.login == {"username": "me", "password": "p@ss"}
    assert address.sentinel_login == {"password": "x&y"}
    assert address.tls == {"ssl_cert_reqs": "required", "ssl_check_hostname": True}


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("localhost:6379", "is not a Redis URL"),
        ("redis://:hunter2@host:port/0", "is not a Redis URL"),
        ("redis://:hunter2@host/zero", "is not a Redis URL"),
        ("redis://:hunt/hunter2@host", "percent-encode"),
        ("redis://:1?hunter2@host", "percent-encode"),
        ("redis://:1#hunter2@host", "percent-encode"),
        ("redis://:hunter2@host?replica=1", "Did you mean 'replicas'"),
        ("redis://host?replicas=all", "Give a number"),
        ("redis://host?ssl_cert_reqs=required", "would not use TLS"),
        ("rediss://host?ssl_cert_reqs=requird", "Did you mean 'required'"),
        ("rediss://host?ssl_ca_certs=/no/such.pem", "not a file"),
        ("redis+sentinel://a,b?sentinel_password=x@hunter2", "lacks the name"),
        ("redis://a:1,b:2", "cannot use Redis Cluster"),
        ("redis+cluster://a:1", "cannot use Redis Cluster"),
    ],
)
def test_a_wrong_url_is_refused_with_its_fix_and_without_its_password(url, advice):
    with pytest.raises(UsageError, match=advice) as refusal:
        parse(url)
    assert "hunter2" not in str(refusal.value)


def test_an_adopted_app_keeps_its_ledger_behind_the_sentinels_of_its_broker():
    conf = Celery(broker="sentinel://:pw@a:1/2;sentinel://:pw@b:3/2", set_as_current=False).conf
    conf.broker_transport_options = {"master_name": "main", "sentinel_kwargs": {"password": "s"}}
    conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    expected = "rediss+sentinel://:pw@a:1,b:3/main/2?sentinel_password=s"
    assert parse(urls.of_broker(conf)) == parse(expected)


def test_the_broker_and_the_backend_verify_certificates_as_the_ledger_does(farm, tmp_path):
    tls = certify(tmp_path)
    port = farm.node(tls=tls).port

    def clients(url):
        app = Celery(set_as_current=False)
        app.conf.update(urls.settings(url))
        yield lambda: Connection(url).call("PING")
        yield lambda: app.connection_for_write().channel().client.ping()
        yield lambda: app.backend.client.ping()

    trusting = f"rediss://{farm.login}127.0.0.1:{port}?ssl_ca_certs={tls[0]}"
    assert all(ping() for ping in clients(trusting))
    for url in (trusting.partition("?")[0], trusting.replace("127.0.0.1", "localhost")):
        for ping in clients(url):
            with pytest.raises(Exception, match=r"CERTIFICATE_VERIFY_FAILED|is not trusted"):
                ping()


def test_a_wrong_password_ends_a_new_process_but_one_with_results_waits(farm):
    node = farm.node()
    with pytest.raises(UsageError, match="refused the password"):
        Connection(f"redis://:wrong@127.0.0.1:{node.port}").call("PING")
    connection = Connection(f"redis://{farm.login}127.0.0.1:{node.port}", retry_for=0.1)
    connection.call("PING")
    node.client.config_set("requirepass", "another")
    node.client.client_kill_filter(_type="normal")
    with pytest.raises(Unavailable, match="refused the password"):
        connection.call("PING")


@pytest.mark.parametrize("db", [0, 1])
def test_a_cluster_is_refused_untouched_even_if_one_node_has_every_slot(farm, db):
    node = farm.node("cluster-enabled yes", f"cluster-port {free_port()}")
    node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    with pytest.raises(UsageError, match="cannot use Redis Cluster"):
        Connection(f"redis://{farm.login}127.0.0.1:{node.port}/{db}").call("PING")
    assert node.client.dbsize() == 0


def test_a_write_counts_only_once_a_replica_has_it_even_when_it_is_sent_again(farm):
    primary, replica = farm.replicated(1)
    connection = Connection(f"redis://{farm.login}127.0.0.1:{primary.port}?replicas=1", retry_for=0)
    connection.call("SET", "a", 1)
    assert replica.client.get("a") == b"1"
    replica.process.send_signal(signal.SIGSTOP)
    for _ in range(2):  # the second changes nothing, on a new connection
        with pytest.raises(Unavailable, match="0 of the 1 replicas"):
            connection.call("SETNX", "b", 1)
    assert connection.call("GET", "a") == b"1"
    replica.process.send_signal(signal.SIGCONT)
    with pytest.raises(Unavailable, match="it is a replica"):
        Connection(f"redis://{farm.login}127.0.0.1:{replica.port}").call("GET", "a")


def test_doctor_says_when_the_replicas_do_not_match_the_url(farm, private_site):
    primary, _ = farm.replicated(1)
    levels = []
    for wanted in range(3):
        url = f"redis://{farm.login}127.0.0.1:{primary.port}?replicas={wanted}"
        private_site.env["DULY_REDIS_URL"] = url
        findings = private_site.json("doctor", status=None)
        levels.append([x["level"] for x in findings if x["check"] == "replicas"])
    assert levels == [["warning"], [], ["error"]]
