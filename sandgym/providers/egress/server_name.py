"""Reads which site a client asks for inside a tunnel: TLS's server name, or HTTP's Host header."""

import asyncio
import re
import ssl
from contextlib import suppress

TLS_HANDSHAKE = b"\x16"
HTTP_REQUEST = re.compile(rb"[A-Z]+ \S+ HTTP/1\.")
HOST_HEADER = re.compile(rb"(?i)\nhost:[ \t]*(?:\[([^\]]*)\]|([^\s:]*))")
MAX_BYTES = 2**16


async def read_server_name(reader: asyncio.StreamReader) -> tuple[bytes, str | None]:
    """Read a client's first message. Return the bytes read, and the host that they name, if they name one."""
    data = await reader.read(MAX_BYTES)
    if data.startswith(TLS_HANDSHAKE):
        return await _read_client_hello(reader, data)
    if HTTP_REQUEST.match(data):
        while b"\r\n\r\n" not in data and len(data) < MAX_BYTES and (more := await reader.read(MAX_BYTES)):
            data += more
        if header := HOST_HEADER.search(data):
            return data, (header[1] or header[2] or b"").decode("latin-1")
    return data, None


async def _read_client_hello(reader: asyncio.StreamReader, data: bytes) -> tuple[bytes, str | None]:
    """Have OpenSSL begin a handshake, which gets as far as the name and then fails for want of a certificate."""
    names: list[str | None] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    incoming = ssl.MemoryBIO()
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    more = data
    with suppress(ssl.SSLError):
        while more and not names and len(data) < MAX_BYTES:
            incoming.write(more)
            try:
                handshake.do_handshake()
            except ssl.SSLWantReadError:
                more = await reader.read(MAX_BYTES)
                data += more
    return data, names[0] if names else "an unreadable TLS handshake"
