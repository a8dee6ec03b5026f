"""Network allowlists: their entries, the proxy's ways round, and the tunnel. The contract has the rest."""

import asyncio
import os
import socket
import ssl
from contextlib import suppress

import pytest
from helpers import make_task, play, write_task

import sandgym
from sandgym.envs.task import Phase
from sandgym.providers.base import SandboxSpec
from sandgym.providers.egress import proxy
from sandgym.providers.egress.allowlist import is_allowed, normalize_allowed_hosts
from sandgym.providers.egress.server_name import read_server_name
from sandgym.providers.egress.tunnel import Tunnel

ENTRIES = normalize_allowed_hosts("allowlist", [" PyPI.example. ", "*.cdn.example", "192.0.2.7", "2001:DB8::/32"])
SPEC = SandboxSpec(network="allowlist", allowed_hosts=("one.test",))
CONNECT = f"exec 3<>/dev/tcp/127.0.0.1/{proxy.PROXY_PORT}"


@pytest.mark.parametrize("host", ["pypi.example", "a.cdn.example", "a.b.cdn.example", "192.0.2.7", "2001:db8::1"])
def test_these_hosts_are_allowed(host):
    assert is_allowed(host, ENTRIES)


@pytest.mark.parametrize(
    "host",
    [
        "a.pypi.example",
        "notpypi.example",
        "cdn.example",
        "xcdn.example",
        "192.0.2.8",
        "3221225991",
        "a b.cdn.example",
        "",
    ],
)
def test_these_hosts_are_not(host):
    assert not is_allowed(host, ENTRIES)


@pytest.mark.parametrize("entry", ["https://a.example", "a.example:443", "a.example/b", "*", "a.*.b", "", "10.0.0.1/8"])
def test_an_entry_that_is_no_host_is_refused_with_its_task(tmp_path, entry):
    task = write_task(tmp_path / "t", f'[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["{entry}"]')
    with pytest.raises(sandgym.ConfigError, match="allowed_hosts"):
        sandgym.run(task, agent="nop")


def test_hosts_need_their_mode_and_a_list():
    with pytest.raises(ValueError, match="goes with"):
        Phase(allowed_hosts=("a.example",))
    with pytest.raises(ValueError, match="a list"):
        SandboxSpec(network="allowlist", allowed_hosts="a.example")


def make_client_hello(name):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (make_client_hello("two.test"), "two.test"),
        (make_client_hello("192.0.2.7"), None),
        (b"GET / HTTP/1.1\r\nhOsT: two.test:80\r\n\r\n", "two.test"),
        (b"SSH-2.0-client\r\n", None),
        (b"\x16" + bytes(99), "an unreadable TLS handshake"),
    ],
    ids=["tls", "tls to an address", "http", "ssh", "broken tls"],
)
async def test_the_name_inside_a_tunnel_is_read_even_in_pieces(data, name):
    reader = asyncio.StreamReader()
    reading = asyncio.create_task(read_server_name(reader))
    for start in range(0, len(data), 20):
        reader.feed_data(data[start : start + 20])
        await asyncio.sleep(0)
    reader.feed_eof()
    read, found = await reading
    assert found == name and read + await reader.read() == data


@pytest.fixture
async def server(monkeypatch):
    """Yield the port of a server that stands for every *.test, and all that it has been sent. It says hi first."""
    received = bytearray()

    async def serve(reader, writer):
        writer.write(b"hi\n")
        while data := await reader.read(999):
            received.extend(data)
        writer.close()

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **more: real("127.0.0.1", *rest, **more))
    monkeypatch.setattr(proxy, "_is_private_to_host", lambda address: False)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listening:
        yield listening.sockets[0].getsockname()[1], received


@pytest.mark.parametrize("name", ["one.test", "two.test"])
async def test_an_allowed_tunnel_does_not_lead_to_another_site_on_its_server(provider, server, name):
    port, received = server
    hello = make_client_hello(name)
    async with provider.open(SPEC) as sandbox:
        await sandbox.upload({"hello": hello}, ".")
        await sandbox.exec(f"{CONNECT}; printf 'CONNECT one.test:{port} HTTP/1.1\\r\\n\\r\\n' >&3; cat hello >&3")
        async with asyncio.timeout(10):
            while not (received or sandbox.refused_hosts):
                await asyncio.sleep(0.01)
    assert (received, sandbox.refused_hosts) == ((hello, []) if name == "one.test" else (b"", [f"two.test:{port}"]))


async def test_a_plain_request_goes_to_its_urls_host_whatever_its_header_says(provider, server):
    port, received = server
    request = f"GET http://one.test:{port}/a?b HTTP/1.1\\r\\nHost: two.test\\r\\nProxy-X: 1\\r\\nA: b\\r\\n\\r\\n"
    async with provider.open(SPEC) as sandbox:
        assert (await sandbox.exec(f"{CONNECT}; printf '{request}' >&3; head -1 <&3; sleep 0.1")).output == "hi\n"
    assert received == b"GET /a?b HTTP/1.1\r\nHost: one.test:%d\r\nConnection: close\r\nA: b\r\n\r\n" % port


async def test_a_new_phase_ends_the_connections_that_it_does_not_allow(provider, server):
    port, _ = server
    async with provider.open(SPEC) as sandbox:
        await sandbox.exec(f"{CONNECT}; printf 'CONNECT one.test:{port} HTTP/1.1\\r\\n\\r\\n' >&3; grep -q hi <&3")
        await sandbox.connect("allowlist", ["one.test", "two.test"])
        assert (await sandbox.exec("timeout 0.2 cat <&3")).exit_code == 124
        await sandbox.connect("no-network")
        assert (await sandbox.exec("timeout 9 cat <&3")).exit_code != 124


@pytest.mark.parametrize("address", ["127.0.0.2", "::1", "::ffff:127.0.0.1", "0.0.0.0", "169.254.0.1", "fe80::1%lo"])
def test_these_addresses_are_never_reached(address):
    assert proxy._is_private_to_host(address)


async def test_abuse_of_the_proxy_neither_aborts_the_episode_nor_uses_up_descriptors():
    junk = f"for x in '' 'a b' 'CONNECT a:b c' 'GET ftp://a/ c' 'CONNECT [ c' '\\xff a b'; do {CONNECT}; "
    junk += 'printf "$x\\r\\n\\r\\n" >&3; head -c 12 <&3; done; ' + f"{CONNECT}; head -c 999999 /dev/zero >&3 2>&-"
    flood = f"for _ in {{1..500}}; do exec {{fd}}<>/dev/tcp/127.0.0.1/{proxy.PROXY_PORT}; done; sleep 0.3"
    counts = []

    async def grader(shell):
        counts.append(len(os.listdir("/proc/self/fd")))
        return 0

    before = len(os.listdir("/proc/self/fd"))
    episode = await play(make_task(grader, sandbox=SPEC), [junk, flood])
    assert episode.outcome == "ok" and episode.turns[0].observation == "HTTP/1.1 400" * 6
    assert proxy.MAX_CONNECTIONS <= counts[0] - before < proxy.MAX_CONNECTIONS + 16


def test_each_phase_of_a_harbor_task_has_its_hosts_and_refusals_are_stored(tmp_path):
    toml = '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["127.0.0.3"]\n'
    toml += '[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = []\n'
    ask = f"{CONNECT}; printf 'CONNECT %s HTTP/1.1\\r\\n\\r\\n' HOST >&3; tail -1 <&3\n"
    test = ask.replace("HOST", "127.0.0.3:2") + "echo 1 >/logs/verifier/reward.txt"
    task = write_task(tmp_path / "t", toml, test, ask.replace("HOST", "127.0.0.3:1") + ask.replace("HOST", "b.test:1"))
    sandgym.run(task, agent="oracle", out=tmp_path / "run")
    [episode] = sandgym.RunFolder.open(tmp_path / "run").episodes()
    assert episode.refused_hosts == ("127.0.0.3:1", "b.test:1", "127.0.0.3:2")
    assert "127.0.0.3:1 is a loopback" in episode.turns[0].observation and "is not on" in episode.grader_output


async def test_in_a_tunnel_a_client_that_does_not_read_holds_up_no_other():
    inward, outward = asyncio.Queue(), asyncio.Queue()
    inside, host = Tunnel(outward.put), Tunnel(inward.put)
    served = asyncio.Queue()
    ends = [
        asyncio.create_task(inside.receive(inward.get, None, 0)),
        asyncio.create_task(host.receive(outward.get, served.put_nowait, 2)),
    ]
    data = os.urandom(3_000_000)
    clients = []
    for number in range(2):
        ours, theirs = socket.socketpair()
        await inside.open(number, theirs)
        _, server = await asyncio.open_connection(sock=await served.get())
        server.write(data)
        server.close()
        clients.append(await asyncio.open_connection(sock=ours))
    async with asyncio.timeout(20):
        assert [await reader.read() for reader, _ in reversed(clients)] == [data, data]
    for end in ends:
        end.cancel()
