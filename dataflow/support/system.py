"""The calls that Linux has and macOS or Windows lacks, each with what those do instead.

Each test of the platform is written out, since that is the form that mypy understands. Each is
followed by a test for the call itself, which some builds of Python for Linux leave out.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import select
import socket
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import psutil

# Files

_SEEKING = threading.Lock()


def sync(path: str | os.PathLike[str]) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    if sys.platform == "win32" and os.path.isdir(path):
        return  # Windows cannot open a folder this way.
    # Windows flushes only a file that is open for writing.
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            # There, fsync leaves the data in the drive's cache. Network drives refuse this.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    """How many bytes came. Threads and forked children may share the descriptor."""
    if sys.platform != "win32" and hasattr(os, "preadv"):
        return os.preadv(descriptor, [into], offset)
    with _SEEKING, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(into) or 0


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    """How many bytes went."""
    # macOS refuses 2 GiB at once.
    data = data[: 1 << 30]
    if sys.platform != "win32" and hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, offset)
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def allocate(descriptor: int, offset: int, nbytes: int) -> None:
    """Lengthen a file by this range. On Linux a lack of room shows now, and not in a write."""
    if sys.platform == "linux" and hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, offset, nbytes)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                os.ftruncate(descriptor, offset)
                raise
    return os.ftruncate(descriptor, offset + nbytes)


def is_in_memory(mount: str) -> bool:
    mounts = psutil.disk_partitions(all=True) if sys.platform == "linux" else ()
    return any((x.mountpoint, x.fstype) == (mount, "tmpfs") for x in mounts)


def user() -> int | None:
    """The user's number. None on Windows, where each user has a temporary folder of their own."""
    if sys.platform != "win32" and hasattr(os, "getuid"):
        return os.getuid()
    return None


def is_private(folder: Path) -> bool:
    """Whether no other user can write there, as far as its owner and its mode tell."""
    status = folder.lstat()
    return user() is None or (status.st_uid == user() and not status.st_mode & 0o022)


def is_public(folder: Path) -> bool:
    """Whether every user can read there, as far as its mode and those above it tell."""
    folder = folder.resolve()
    with suppress(OSError):
        is_reached = all(above.stat().st_mode & 0o001 for above in folder.parents)
        return is_reached and folder.stat().st_mode & 0o005 == 0o005
    return False


def connecting_users(client_port: int, server_port: int) -> set[int]:
    """Who on this machine has a connection between these ports. Only Linux tells."""
    users = set()
    for table in ("tcp", "tcp6") if sys.platform == "linux" else ():
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, client, server, *_, user = line.split()[:8]
                if (int(client[-4:], 16), int(server[-4:], 16)) == (client_port, server_port):
                    users.add(int(user))
    return users


def may_hold_code(folder: Path) -> bool:
    """False on a file system that is mounted with `noexec`."""
    if sys.platform == "linux" and hasattr(os, "statvfs"):
        return not os.statvfs(folder).f_flag & os.ST_NOEXEC
    return True


# Limits and memory


def limit(kind: Literal["NOFILE", "AS", "DATA", "FSIZE"]) -> int | None:
    """The process's limit on open files, or on the bytes of its addresses, its data or a file."""
    if sys.platform != "win32":
        with suppress(ImportError):
            import resource

            soft, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{kind}"))
            return None if soft == resource.RLIM_INFINITY else soft
    return None


def private_memory(nbytes: int) -> mmap.mmap:
    """Pages that cost nothing until touched, and that a forked child does not share."""
    if sys.platform != "win32" and hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    return mmap.mmap(-1, nbytes)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Memory that is about to be filled then takes one fault for each 2 MiB, and not 512."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps what each thread has freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def discard_pages(address: int, nbytes: int) -> None:
    """Give the system the whole pages in this memory, whose contents do not matter."""
    start, end = address + -address % mmap.PAGESIZE, (address + nbytes) & -mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def widen_stacks(nbytes: int) -> None:
    """Give the threads that libraries start from now on this much, whatever `ulimit -s` says."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "pthread_getattr_default_np"):
        # Larger than pthread_attr_t on any processor.
        attributes, size = (ctypes.c_uint64 * 32)(), ctypes.c_size_t()
        libc.pthread_getattr_default_np(attributes)
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(max(size.value, nbytes)))
        libc.pthread_setattr_default_np(attributes)
        libc.pthread_attr_destroy(attributes)


# Forks


def before_fork(action: Callable[[], None]) -> None:
    if sys.platform != "win32" and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=action)


def after_fork(action: Callable[[], None]) -> None:
    """Do this in each forked child."""
    if sys.platform != "win32" and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def skip_native_exit_handlers() -> None:
    """End the process, with its status, as soon as Python has finished. It takes glibc."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


# Cores


def processor_traits() -> frozenset[str]:
    """Linux's words for the first core, such as its maker and its instruction sets."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return frozenset(" ".join(takewhile(str.strip, lines)).split())
    return frozenset()


def allowed_cores() -> list[int]:
    if sys.platform == "linux" and hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    if hasattr(psutil.Process, "cpu_affinity"):
        return sorted(psutil.Process().cpu_affinity())
    return list(range(os.cpu_count() or 1))


def confine(cores: Collection[int]) -> None:
    """Keep this process's threads, and so those that they start, on these cores. macOS cannot."""
    if threads := pinnable_threads():
        for thread in threads:
            pin(thread, cores)
    elif hasattr(psutil.Process, "cpu_affinity"):
        with suppress(psutil.Error, OSError, ValueError):
            psutil.Process().cpu_affinity(list(cores))


def pinnable_threads() -> list[int]:
    """This process's threads, or none where they cannot be pinned one by one."""
    if sys.platform == "linux" and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            return sorted(map(int, os.listdir("/proc/self/task")))
    return []


def pin(thread: int, cores: Collection[int]) -> None:
    """For one of `pinnable_threads`, which may have ended since."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setaffinity(thread, cores)


def thread_name_file(thread: int) -> Path:
    """Where the name of one of `pinnable_threads` is read and written."""
    return Path(f"/proc/self/task/{thread}/comm")


# Names that one process at a time may hold


def claim(name: str) -> Callable[[], None] | None:
    """Hold a name until the result is called or the process ends. None if it is held already."""
    if not has_abstract_sockets():
        import filelock

        lock = filelock.FileLock(Path(tempfile.gettempdir(), _plain(name)), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return None
        return lock.release
    holder = local_socket(socket.SOCK_DGRAM)
    try:
        holder.bind(abstract_address(name))
    except OSError:
        holder.close()
        return None
    return holder.close


def is_claimed(name: str) -> bool:
    if has_abstract_sockets():
        with local_socket(socket.SOCK_DGRAM) as asker:
            return not asker.connect_ex(abstract_address(name))
    if release := claim(name):
        release()
    return not release


def _plain(name: str) -> str:
    return "".join(letter if letter.isalnum() else "-" for letter in name)


# Sharing memory by descriptor. Where `shares_memory` is false, a Session uses another transport.

# poll's POLLIN and POLLOUT.
READABLE, WRITABLE = 1, 4
HUGE_PAGE_BYTES = 2 << 20
# Python has no names for these. The last is FALLOC_FL_PUNCH_HOLE with FALLOC_FL_KEEP_SIZE.
_MAP_FIXED, _MADV_COLLAPSE, _PUNCH_HOLE = 0x10, 25, 3


def has_abstract_sockets() -> bool:
    return sys.platform == "linux" and hasattr(socket, "AF_UNIX")


def shares_memory() -> bool:
    calls = (socket, "send_fds"), (socket, "recv_fds"), (select, "poll"), (os, "sched_yield")
    return has_abstract_sockets() and all(hasattr(*call) for call in calls)


def abstract_address(name: str) -> str:
    """It leaves no file behind, and is free again when its holder dies."""
    return f"\0{name}"[:100]


def local_socket(kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    if sys.platform == "linux":
        return socket.socket(socket.AF_UNIX, kind)
    raise _unsupported()


def poller() -> tuple[Any, Callable[[], None]]:
    """A `select.poll`, and the call that yields the core between polls."""
    if sys.platform == "linux" and shares_memory():
        return select.poll(), os.sched_yield
    raise _unsupported()


def pipe() -> tuple[int, int]:
    """Its reading end, and a writing end that never blocks."""
    if sys.platform == "linux":
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        return reader, writer
    raise _unsupported()


def send_descriptors(connection: socket.socket, descriptors: Sequence[int]) -> None:
    if sys.platform != "linux":
        raise _unsupported()
    socket.send_fds(connection, [b"."], descriptors)


def receive_descriptors(connection: socket.socket, most: int) -> list[int] | None:
    """None if the sender has ended. Those for which the process has no room are dropped."""
    if sys.platform == "linux":
        said, descriptors, _, _ = socket.recv_fds(connection, 1, most)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors if said else None
    raise _unsupported()


def nameless_file(label: bytes = b"dataflow") -> int:
    """Memory that ends with the last process that holds it."""
    if sys.platform != "linux":
        raise _unsupported()
    # Portable builds of Python lack os.memfd_create. The flag is MFD_CLOEXEC.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label, 1)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def peer_process(connection: socket.socket) -> psutil.Process | None:
    """The process at the other end, if this one can see it and signal it."""
    if sys.platform == "linux":
        with suppress(OSError, psutil.Error):
            said = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, owner, _ = struct.unpack("iII", said)
            if pid and user() in (0, owner):
                return psutil.Process(pid)
    return None


def kill(process: psutil.Process) -> None:
    """Returns once none of its threads can run another instruction."""
    with suppress(psutil.NoSuchProcess):
        process.kill()
        while process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        ):
            time.sleep(0.001)


def map_file(descriptor: int, offset: int, nbytes: int) -> ctypes.Array[ctypes.c_ubyte]:
    """Part of a `nameless_file`, in huge pages if `offset` is at one and the system has them.

    Unlike an `mmap.mmap` it holds no descriptor, so there may be thousands.
    """
    if sys.platform != "linux":
        raise _unsupported()
    libc, size, pointer = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, ctypes.c_void_p
    libc.mmap.restype = ctypes.c_ssize_t

    def mapped(at: int, length: int, access: int, flags: int, file: int, start: int) -> int:
        got: int = libc.mmap(pointer(at), size(length), access, flags, file, ctypes.c_int64(start))
        if got == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return got

    room = nbytes + HUGE_PAGE_BYTES * (nbytes >= HUGE_PAGE_BYTES)
    first = mapped(0, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address = first + (-first % HUGE_PAGE_BYTES if room > nbytes else 0)
    memory = (ctypes.c_ubyte * nbytes).from_address(address)
    weakref.finalize(memory, libc.munmap, pointer(first), size(room)).atexit = False
    access = mmap.PROT_READ | mmap.PROT_WRITE
    mapped(address, nbytes, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
    return memory


def collapse_pages(address: int, nbytes: int) -> None:
    """Put shared memory in huge pages, which by default it never gets. It takes Linux 6.1."""
    if sys.platform == "linux":
        advise = ctypes.CDLL(None).madvise
        start, end = address + -address % HUGE_PAGE_BYTES, address + nbytes
        for page in range(start, end - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            # Only a range that has some page can be collapsed.
            ctypes.string_at(page, 1)
            advise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE_BYTES), _MADV_COLLAPSE)


def free_range(descriptor: int, offset: int, nbytes: int) -> None:
    """Of any file, even while other processes map it."""
    if sys.platform == "linux":
        span = ctypes.c_int64(offset), ctypes.c_int64(nbytes)
        ctypes.CDLL(None).fallocate(descriptor, _PUNCH_HOLE, *span)


def free_pages(memory: mmap.mmap) -> None:
    """Of a `nameless_file`, even while other processes map them."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_REMOVE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_REMOVE)


def _unsupported() -> OSError:
    return OSError(errno.ENOSYS, "this system cannot pass memory between processes")
