"""How the ranks of a communicator on one machine come to share a page of memory.

The page is an unnamed file, so it ends with its last user, however that one ends. The first rank
to arrive makes it, and hands it to the others over an abstract socket, whose name is the
communicator's key. Every rank arrives before it calls the library, and the library returns only
when all have called it. So the socket is needed only while the communicator is being made.
"""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from nccl._waiting import Background

NAME = "nccl4py-page"
_ANSWER_SECONDS = 10.0  # the rank that serves needs the GIL to answer
_CREDENTIALS = struct.Struct("iII")  # struct ucred
_LOCK = struct.Struct("hhqqi4x")  # struct flock
# A Python that was built for an old C library, as conda's is, lacks these and os.memfd_create.
_MFD_CLOEXEC, _F_OFD_GETLK, _F_OFD_SETLK = 1, 36, 37


def key_for(*parts: bytes | str) -> str:
    """A name that only those who know the parts can tell beforehand, and that hides them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def create(size: int) -> int:
    """The descriptor of a new page. Memory is taken only for the parts that get used."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(NAME.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_own_user(connection: socket.socket) -> bool:
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(found)[1] == os.geteuid()


class Server:
    """Hands a page to this user's processes that ask for `key`. OSError if another does so."""

    def __init__(self, key: str, descriptor: int) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(f"\0{NAME}-{key}")
            self._listener.listen(socket.SOMAXCONN)
            self._descriptor = os.dup(descriptor)
        except OSError:
            self._listener.close()
            raise
        self._thread = Background(self._serve)
        if not self._thread.start(or_here=False):
            self._release()

    def _serve(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with connection, suppress(OSError):
                    if _is_own_user(connection):
                        socket.send_fds(connection, [b"."], [self._descriptor])
        self._release()

    def _release(self) -> None:
        self._listener.close()
        os.close(self._descriptor)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in accept
            self._thread.wait(1)


def fetch(key: str) -> int | None:
    """The descriptor of the page that is served under `key`, or None if none is."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError):
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect(f"\0{NAME}-{key}")
        if not _is_own_user(connection):
            raise PermissionError("the rank that has the page belongs to another user")
        for descriptor in socket.recv_fds(connection, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            return descriptor
    return None


def _lock_for(seat: int) -> bytes:
    return _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, seat, 1, 0)


def hold(descriptor: int, seat: int) -> int:
    """Lock a seat's byte until the descriptor that this returns is closed, or the process dies."""
    # A lock belongs to one opening of the file, and all who were handed the page share the first.
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
    try:
        fcntl.fcntl(own, _F_OFD_SETLK, _lock_for(seat))
        if not is_held(descriptor, seat):
            raise OSError("this system does not show file locks")
    except OSError:
        os.close(own)
        raise
    return own


def is_held(descriptor: int, seat: int) -> bool:
    """Whether a seat's byte is locked through any other opening of the file."""
    answer = fcntl.fcntl(descriptor, _F_OFD_GETLK, _lock_for(seat))
    return _LOCK.unpack(answer)[0] != fcntl.F_UNLCK


def of_this_user() -> Iterator[int]:
    """A descriptor, to read and then to close, of each page that this user's processes have."""
    seen: set[int] = set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has ended
            if os.stat(f"/proc/{process}").st_uid != os.geteuid():
                continue
            for number in os.listdir(f"/proc/{process}/fd"):
                with suppress(OSError):
                    path = f"/proc/{process}/fd/{number}"
                    is_page = os.readlink(path).startswith(f"/memfd:{NAME}")
                    if is_page and (inode := os.stat(path).st_ino) not in seen:
                        seen.add(inode)
                        yield os.open(path, os.O_RDONLY)


def obstacle() -> OSError | None:
    """What would keep ranks from sharing a page here, if anything would."""
    key, opened = key_for(os.urandom(16)), []
    try:
        opened.append(create(2**26))  # about what 64 ranks need
        server = Server(key, opened[0])
        try:
            if (fetched := fetch(key)) is None:
                raise OSError("a file descriptor cannot be passed over a Unix socket")
        finally:
            server.close()
        opened.append(fetched)
        opened.append(hold(fetched, 0))
    except OSError as error:
        return error
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None
