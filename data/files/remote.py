"""URLs through fsspec, with retries."""

import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from longcarry.configs.errors import UserError

PROTOCOLS = ("http", "https", "s3", "hf")
RETRY_SECONDS = 600  # well inside train.hang_minutes
FIRST_WAIT, LONGEST_WAIT, SILENCE = 0.1, 30, 30  # seconds
CONNECTIONS = 16
AS_STORED = {"Accept-Encoding": "identity"}


class Unavailable(UserError):
    """The server says that there is no such file, or none for us: many answer both alike."""


class Forbidden(Unavailable):
    pass


def fetch(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    options = {"cache_type": "none"} if url.startswith("hf:") else {}  # or it reads 5 MB ahead
    data = ask(url, lambda system: system.cat_file(url, start=start, end=stop, **options))
    if start is not None and stop is not None and len(data) > stop - start:
        raise UserError(f"the server of {url} does not serve ranges of a file; download it, or use another server")
    return data


def describe(url: str) -> dict[str, Any]:
    """A file's `size`, and whatever marks its version."""
    from fsspec.asyn import sync

    if url.startswith("http"):
        return ask(url, lambda system: sync(system.loop, _first_byte, system, url))
    return ask(url, lambda system: system.info(url))


async def _first_byte(system: Any, url: str) -> dict[str, Any]:
    """fsspec's own `info` has no size for a .gz file that is served with a Content-Encoding, as many are."""
    session = await system.set_session()
    async with session.get(system.encode_url(url), headers=AS_STORED | {"Range": "bytes=0-0"}) as answer:
        if answer.status != 416:  # which is how an empty file answers
            answer.raise_for_status()
        size = answer.headers.get("Content-Range", "").rpartition("/")[2] or answer.headers.get("Content-Length", "")
        if not size.isdigit():
            raise UserError(f"the server of {url} does not tell its size; download it, or use another server")
        return {"size": int(size), "ETag": answer.headers.get("ETag") or answer.headers.get("Last-Modified")}


def ask[T](url: str, request: Callable[[Any], T]) -> T:
    """`request` gets the URL's file system, and is repeated through an outage."""
    system, wait = _file_system(url.partition("://")[0]), FIRST_WAIT
    try:
        patience = float(os.environ.get("LONGCARRY_RETRY_SECONDS") or RETRY_SECONDS)
    except ValueError:
        raise UserError("LONGCARRY_RETRY_SECONDS must be a number of seconds, such as 600") from None
    deadline = time.monotonic() + patience
    while True:
        try:
            return request(system)
        except UserError:
            raise
        except Exception as error:  # each protocol's client has classes of its own
            fault = _passing_fault(url, error)
        if time.monotonic() >= deadline:
            raise UserError(f"cannot read {url}: {fault}, still after {patience:g} s (LONGCARRY_RETRY_SECONDS)")
        if wait > 1:
            logging.getLogger(__name__).warning(f"cannot read {url}: {fault}; trying again")
        time.sleep(wait * random.uniform(0.5, 1))  # so that the ranks do not all come back at once
        wait = min(2 * wait, LONGEST_WAIT)


def _passing_fault(url: str, error: BaseException) -> str:
    """Raises if waiting will not help. A client's own words are left out: they can hold a signed redirect."""
    causes = list(_causes(error))
    status, root = next(filter(None, map(_status, causes)), None), causes[-1]
    fault = f"status {status}" if status else type(root).__name__
    if status == 404 or (not status and isinstance(root, FileNotFoundError)):
        raise Unavailable(f"{url} does not exist") from None
    if status in (401, 403) or "Credentials" in fault:
        raise Forbidden(f"no access to {url} ({fault}); check the address and your credentials") from None
    if (400 <= status < 500 and status not in (408, 429)) if status else isinstance(root, ValueError):
        raise UserError(f"cannot read {url}: {fault}") from None
    return fault


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """As aiohttp, botocore and the hub's client each report it."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(response, "status_code", None)


@cache
def _file_system(protocol: str) -> Any:
    import aiohttp
    import fsspec

    if protocol not in PROTOCOLS:
        raise UserError(f"cannot read {protocol}:// addresses, only {', '.join(PROTOCOLS)}")
    options: dict[str, Any] = {"use_listings_cache": False} if protocol == "s3" else {}
    if protocol.startswith("http"):
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
        session = {"timeout": timeout, "trust_env": True, "auto_decompress": False}
        options = {"client_kwargs": session, "headers": AS_STORED}
    try:
        return fsspec.filesystem(protocol, skip_instance_cache=True, **options)
    except ImportError:
        raise UserError(f"{protocol}:// needs another package: pip install 'longcarry[{protocol}]'") from None
