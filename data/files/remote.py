"""Read URLs through fsspec, and retry through outages."""

import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from longcarry.configs.errors import Outage, UserError

PROTOCOLS = ("http", "https", "s3", "hf")
RETRY_SECONDS = 600  # well inside train.hang_minutes
FIRST_WAIT = 0.1  # seconds before the first retry; each later wait is twice as long
LONGEST_WAIT = 30
SOCKET_TIMEOUT = 30  # seconds of silence after which a request has failed
CONNECTIONS = 16
AS_STORED = {"Accept-Encoding": "identity"}  # asks a web server not to compress, so that byte offsets hold


class Unavailable(UserError):
    """The file is missing or forbidden. Many servers give the same answer for both."""


class Forbidden(Unavailable):
    """The server refuses access, or there are no credentials for it."""


def fetch(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    options = {"cache_type": "none"} if url.startswith("hf:") else {}  # the hub's client would read 5 MB ahead
    data = with_retries(url, lambda system: system.cat_file(url, start=start, end=stop, **options))
    if start is not None and stop is not None and len(data) > stop - start:
        raise _no_ranges(url)
    return data


def _no_ranges(url: str) -> UserError:
    return UserError(f"the server of {url} does not serve ranges of a file; download it, or use another server")


def describe(url: str) -> dict[str, Any]:
    """Return a file's `size`, and whichever key marks its version."""
    from fsspec.asyn import sync

    if url.startswith("http"):
        return with_retries(url, lambda system: sync(system.loop, _describe_over_http, system, url))
    return with_retries(url, lambda system: system.info(url))


async def _describe_over_http(system: Any, url: str) -> dict[str, Any]:
    """Ask for the first byte, since fsspec's `info` gives no size for a .gz that is served with a Content-Encoding."""
    session = await system.set_session()
    async with session.get(system.encode_url(url), headers=AS_STORED | {"Range": "bytes=0-0"}) as answer:
        if answer.status != 416:  # an empty file has no first byte, and answers 416
            answer.raise_for_status()
        _, _, size = answer.headers.get("Content-Range", "").rpartition("/")
        size = size or answer.headers.get("Content-Length", "")
        if not size.isdigit():
            raise UserError(f"the server of {url} does not tell its size; download it, or use another server")
        return {"size": int(size), "ETag": answer.headers.get("ETag") or answer.headers.get("Last-Modified")}


def with_retries[T](url: str, request: Callable[[Any], T]) -> T:
    """Call `request` with the URL's file system, again and again until it succeeds or the time is up."""
    system = _file_system(url.partition("://")[0])
    wait = FIRST_WAIT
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
            fault = _temporary_fault(url, error)
        if time.monotonic() >= deadline:
            raise Outage(f"cannot read {url}: {fault}, still after {patience:g} s (LONGCARRY_RETRY_SECONDS)")
        if wait > 1:
            logging.getLogger(__name__).warning(f"cannot read {url}: {fault}; trying again")
        time.sleep(wait * random.uniform(0.5, 1))  # so that the ranks do not all come back at once
        wait = min(2 * wait, LONGEST_WAIT)


def _temporary_fault(url: str, error: BaseException) -> str:
    """Describe an error that is worth a retry, and raise any other.

    The client's own message is left out, because it can hold a signed URL.
    """
    causes = list(_causes(error))
    root = causes[-1]
    status = next(filter(None, map(_status, causes)), None)
    fault = f"status {status}" if status else type(root).__name__
    if status == 404 or (not status and isinstance(root, FileNotFoundError)):
        raise Unavailable(f"{url} does not exist") from None
    if status in (401, 403) or "Credentials" in fault:
        raise Forbidden(f"no access to {url} ({fault}); check the address and your credentials") from None
    is_refused = status is not None and 400 <= status < 500 and status not in (408, 429)
    is_malformed = status is None and isinstance(root, ValueError)
    if is_malformed and "range requests" in str(root):  # from 2027 on, fsspec notices this before `fetch` can
        raise _no_ranges(url) from None
    if is_refused or is_malformed:
        raise UserError(f"cannot read {url}: {fault}") from None
    return fault


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Return the HTTP status, which aiohttp, botocore and the hub's client each keep in another place."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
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
        timeout = aiohttp.ClientTimeout(sock_connect=SOCKET_TIMEOUT, sock_read=SOCKET_TIMEOUT)
        session = {"timeout": timeout, "trust_env": True, "auto_decompress": False}
        options = {"client_kwargs": session, "headers": AS_STORED}
    try:
        system = fsspec.filesystem(protocol, skip_instance_cache=True, **options)
    except ImportError:
        raise UserError(f"{protocol}:// needs another package: pip install 'longcarry[{protocol}]'") from None
    if protocol.startswith("http"):
        # From 2027 on, fsspec's own retries would outlast our deadline, and log the client's messages. Older releases
        # do not know this as an option.
        system.retries = 0
    return system
