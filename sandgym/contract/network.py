"""Contract tests of the network modes."""

import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandgym.contract.fixtures import ContractBase
from sandgym.errors import ConfigError

LARGE_BYTES = 5_000_000
# Prints the size of each URL's body, or else its status. "CONNECT host:port" asks for that by a tunnel.
FETCH_PROGRAM = """
import http.client, os, sys, urllib.error, urllib.request
for url in sys.argv[1:]:
    try:
        if url.startswith("CONNECT"):
            connection = http.client.HTTPConnection(os.environ["HTTPS_PROXY"].partition("//")[2])
            connection.set_tunnel(url.split()[1])
            connection.request("GET", "/")
            print(len(connection.getresponse().read()))
        else:
            print(len(urllib.request.urlopen(url, timeout=30).read()))
    except urllib.error.HTTPError as error:
        print(error.code)
    except OSError:
        print("failed")
"""


def probe_command(address, port):
    """Return a command that prints "yes" if it can open a TCP connection, and otherwise "no"."""
    return f"timeout 3 bash -c ': </dev/tcp/{address}/{port}' 2>/dev/null && echo yes || echo no; "


@contextmanager
def serve_http(address):
    """Serve LARGE_BYTES at every path, and yield the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(LARGE_BYTES))
            self.end_headers()
            self.wfile.write(bytes(LARGE_BYTES))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class NetworkContract(ContractBase):
    """Tests that the provider enforces each network mode that it declares."""

    @pytest.mark.parametrize("mode", ["no-network", "public", "allowlist"])
    async def test_a_network_mode_holds_or_is_refused(self, provider, mode):
        if mode not in provider.capabilities(self.spec).networks:
            with pytest.raises(ConfigError, match=mode):
                await provider.check(replace(self.spec, network=mode))
            return
        if mode != "public":
            assert await self.run_in_new_sandbox(provider, "tail -n +2 /proc/net/route 2>&-", network=mode) == ""
        elif self.outside is None:
            pytest.skip("set `outside` to test a public network")
        # A sandbox would come to the host's loopback as its own, or through its gateway.
        program = "import socket; print(socket.inet_ntoa(bytes.fromhex(input().split()[2])[::-1]))"
        gateway = f'$(sed -n 2p /proc/net/route 2>&- | python3 -c "{program}" 2>/dev/null || echo 127.0.0.1)'
        with socket.create_server(("127.0.0.1", 0)) as private:
            port = private.getsockname()[1]
            command = f"export G={gateway}; " + probe_command("127.0.0.1", port) + probe_command("$G", port)
            assert await self.run_in_new_sandbox(provider, command, network=mode) == "no\nno\n"
        if self.outside:
            with socket.create_server((self.outside, 0)) as public:
                observed = await self.run_in_new_sandbox(provider, probe_command(*public.getsockname()), network=mode)
            assert observed == ("yes\n" if mode == "public" else "no\n")

    async def test_the_network_is_switched_off_and_on(self, provider):
        self.require(provider, "switches_network")
        if "public" not in provider.capabilities(self.spec).networks or not self.outside:
            pytest.skip("it needs a public network, and `outside`")
        spec = replace(self.spec, other_networks=frozenset({"public"}))
        await provider.check(spec)
        with socket.create_server((self.outside, 0)) as server:
            async with provider.open(spec) as sandbox:
                probe = probe_command(*server.getsockname())
                observed = [(await sandbox.exec(probe)).output]
                for network in ("public", "no-network", "public"):
                    await sandbox.connect(network)
                    observed.append((await sandbox.exec(probe)).output)
        assert observed == ["no\n", "yes\n"] * 2

    async def test_sandboxes_on_a_public_network_cannot_reach_each_other(self, provider):
        if "public" not in provider.capabilities(self.spec).networks:
            pytest.skip("the provider does not declare a public network")
        spec = replace(self.spec, network="public")
        await provider.check(spec)
        async with provider.open(spec) as first:
            await first.exec("python3 -m http.server 8000 &>/dev/null &")
            await first.exec("until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done", timeout=30)
            print_address = r"grep -B1 '/32 host' /proc/net/fib_trie | grep -oE '([0-9]+\.){3}[0-9]+'"
            print_address += r" | grep -m1 -v '^127\.'"
            probe = probe_command((await first.exec(print_address)).output.strip(), 8000)
            assert (await first.exec(probe)).output == "yes\n"
            assert await self.run_in_new_sandbox(provider, probe, network="public") == "no\n"

    async def test_an_allowlist_holds_by_name_changes_and_records_what_it_refused(self, provider, monkeypatch):
        if "allowlist" not in provider.capabilities(self.spec).networks or not self.outside:
            pytest.skip("it needs the network allowlist, and `outside`")
        looked_up = []
        real_getaddrinfo = socket.getaddrinfo

        def getaddrinfo(host, *arguments, **options):
            if str(host).endswith(".test"):
                looked_up.append(host)
                host = "127.0.0.1" if host == "home.wild.test" else self.outside
            return real_getaddrinfo(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
        spec = replace(self.spec, network="allowlist", allowed_hosts=("one.test", "*.wild.test"))
        await provider.check(spec)
        with serve_http(self.outside) as port, serve_http("127.0.0.1") as private_port:
            async with provider.open(spec) as sandbox:
                await sandbox.upload({"fetch.py": FETCH_PROGRAM}, "/tmp")

                async def fetch(*hosts, shell=sandbox):
                    urls = [f"'CONNECT {host[1:]}'" if host[0] == "+" else f"http://{host}/" for host in hosts]
                    return (await shell.exec(f"python3 /tmp/fetch.py {' '.join(urls)}", timeout=60)).output.split()

                one, two, reached = f"one.test:{port}", f"two.test:{port}", str(LARGE_BYTES)
                assert await fetch(one, f"+{one}", f"a.b.wild.test:{port}") == [reached] * 3
                refused = two, f"wild.test:{port}", f"{self.outside}:{port}", f"home.wild.test:{private_port}"
                assert await fetch(*refused, f"+{two}") == [*["403"] * 4, "failed"]
                assert "two.test" not in looked_up
                around = probe_command(self.outside, port) + "getent hosts one.test"
                assert (await sandbox.exec(around, timeout=60)).output == "no\n"
                await sandbox.connect("allowlist", ["two.test"])
                async with sandbox.grading() as grader:
                    assert await fetch(one, two, shell=grader) == ["403", reached]
                assert list(sandbox.refused_hosts) == [*refused, one]
