"""Whoever reaches a cluster can run code on it. So it is either on loopback or behind mutual TLS."""

from __future__ import annotations

import asyncio
import ipaddress
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal
from urllib.parse import urlsplit

from distributed import Security, rpc
from distributed.comm import CommClosedError, unparse_host_port

from tensmith.errors import ClusterError

Role = Literal["client", "worker"]

CONNECT_SECONDS = 3  # Dask would try for 30
JOIN_SECONDS = 15  # for a scheduler that has answered once, and may be busy
_PORT = 8786


def is_loopback(host: str) -> bool:
    """No name is looked up, since it could stand for something else by the time it is used."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_private(what: str, address: str) -> None:
    """Refuses an address that strangers could use. TLS is enough, since Dask's asks both ends for a certificate."""
    parts = urlsplit(address)
    if parts.scheme not in ("tls", "wss", "inproc") and not is_loopback(parts.hostname or ""):
        raise ClusterError(
            f"{what} is at {address}, beyond loopback and without TLS, where anyone could run code through it. "
            "Keep it on 127.0.0.1, or set up mutual TLS as docs/cluster.md shows."
        )


def split(address: str) -> tuple[str, str, int | None]:
    """The scheme if there is one, the host and the port."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.scheme in ("", "tcp", "tls") and not parts.path:
            return parts.scheme, "127.0.0.1" if parts.hostname == "localhost" else parts.hostname, parts.port
    except ValueError:
        pass
    raise ClusterError(f"{address!r} is not an address such as 127.0.0.1:8786 or tls://scheduler.example:8786")


def reach(address: str, role: Role) -> str:
    """The scheduler's address in full, once it has answered and is known to be private.

    Certificates come from Dask's configuration.
    """
    scheme, host, port = split(address)
    scheme = scheme or ("tcp" if is_loopback(host) and not Security().require_encryption else "tls")
    address = f"{scheme}://{unparse_host_port(host, _PORT if port is None else port)}"
    check_private("the scheduler", address)
    arguments = _credentials(address, role)
    try:
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this one has an event loop already
            identity = thread.submit(asyncio.run, _identity(address, arguments)).result()
    except (OSError, RuntimeError) as error:
        raise ClusterError(f"cannot reach a scheduler at {address}: {_reason(error)}") from error
    check_private("the scheduler", identity["address"])  # it may listen on more than the address that was used
    return address


def _credentials(address: str, role: Role) -> dict[str, Any]:
    settings = f"distributed.comm.tls.ca-file, and cert and key under distributed.comm.tls.{role}"
    try:
        arguments: dict[str, Any] = Security().get_connection_args(role)
    except OSError as error:
        raise ClusterError(f"cannot use the certificate files ({error}). Check Dask's {settings}.") from error
    if address.startswith("tls") and not arguments["ssl_context"]:
        raise ClusterError(f"{address} needs mutual TLS, and this {role} has no certificate. Set Dask's {settings}.")
    return arguments


async def _identity(address: str, arguments: dict[str, Any]) -> dict[str, Any]:
    async with rpc(address, timeout=CONNECT_SECONDS, connection_args=arguments) as scheduler:
        identity: dict[str, Any] = await asyncio.wait_for(scheduler.identity(n_workers=0), 2 * CONNECT_SECONDS)
    return identity


def _reason(error: Exception) -> str:
    if isinstance(error, CommClosedError):
        return "it hung up. If it uses TLS, use tls:// and a certificate that its authority has signed."
    return str(error.__cause__ or error) or "it does not answer"
