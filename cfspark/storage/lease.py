"""Mutual exclusion between the runs that write to one directory.

A root has one lease for each stage that may run in parallel with another. `train` and `neighbours` each hold their
own; every other writer holds both.
"""

import fcntl
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

from cfspark.errors import CfsparkError
from cfspark.filesystem import FileSystem, is_local
from cfspark.schemas.operations import LeaseRecord
from cfspark.storage.table_store import TableStore

log = logging.getLogger(__name__)

PARALLEL_STAGES = "train", "neighbours"
LEASE_SECONDS = 120.0
RENEWALS_PER_LEASE = 8
POLL_INTERVAL_SECONDS = 2


class LeaseHeldError(CfsparkError):
    """Another run holds the lease."""


class Lease(Protocol):
    """A held lease. Its constructor acquires it, or raises `LeaseHeldError` with a description of the holder."""

    def verify_ownership(self) -> None:
        """Raise CfsparkError if another run may have acquired the lease since."""

    def close(self) -> None:
        """Release the lease."""


@contextmanager
def lock_root(store: TableStore, wait_seconds: float = 0, names: Sequence[str] = PARALLEL_STAGES) -> Iterator[None]:
    """Hold the leases `names` of a root; by default all of them. See `lock_directory`."""
    previous_verifier = store.verify_lease
    with lock_directory(store.file_system, store.location, [f"lease/{name}" for name in names], wait_seconds) as verify:
        store.verify_lease = verify
        try:
            yield
        finally:
            store.verify_lease = previous_verifier


@contextmanager
def lock_directory(
    file_system: FileSystem, directory: str, names: Sequence[str], wait_seconds: float = 0
) -> Iterator[Callable[[], None]]:
    """Hold leases that are stored under `directory`.

    Args:
        file_system: The file system of `directory`.
        directory: The directory that the caller writes to.
        names: The relative paths of the leases. All callers acquire them in the same order.
        wait_seconds: How long to wait for another run to release them.

    Yields:
        A function that raises CfsparkError if a lease has been lost.

    Raises:
        LeaseHeldError: Another run still holds one of the leases after `wait_seconds`.
    """
    deadline = time.monotonic() + wait_seconds
    leases: list[Lease] = []

    def verify_leases() -> None:
        for lease in leases:
            lease.verify_ownership()

    with ExitStack() as stack:
        while len(leases) < len(names):
            path = f"{directory}/{names[len(leases)]}"
            try:
                leases.append(FileLockLease(path) if is_local(path) else ExpiringLease(file_system, path))
                stack.callback(leases[-1].close)
            except LeaseHeldError as error:
                if time.monotonic() >= deadline:
                    message = f"Another run is writing to {directory}: {error}. Retry later, or give --wait SECONDS."
                    raise LeaseHeldError(message) from None
                time.sleep(POLL_INTERVAL_SECONDS)
        yield verify_leases


class FileLockLease:
    """The `Lease` of a local path. The operating system releases it when its process ends."""

    def __init__(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._file = open(path, "a+", encoding="utf-8")  # noqa: SIM115  (open for as long as the lease is held)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with self._file:
                self._file.seek(0)
                raise LeaseHeldError(self._file.read() or "a process that is starting") from None
        self._file.truncate(0)
        print(_describe_process(), end="", file=self._file, flush=True)

    def verify_ownership(self) -> None:
        """A file lock cannot be lost."""

    def close(self) -> None:
        self._file.close()


class ExpiringLease:
    """The `Lease` of a remote path. It expires `LEASE_SECONDS` after its holder last renewed it.

    The lease is the record with the highest generation number in the directory `path`. A run acquires it by creating
    the next generation once that record has expired, and only one of several runs can create the same file.
    """

    def __init__(self, file_system: FileSystem, path: str) -> None:
        self._file_system = file_system
        self._directory = path
        generations = self._list_generations()
        self._generation = max(generations, default=0) + 1
        if generations and (text := file_system.read_text(self._get_record_path(generations[-1]))):
            record = LeaseRecord.model_validate_json(text)
            if (remaining_seconds := record.expiry_time - time.time()) > 0:
                raise LeaseHeldError(
                    f"{record.holder} (if it has died, its lease expires in {remaining_seconds:.0f} s)"
                )
        self._expiry_time = time.time() + LEASE_SECONDS
        is_created = file_system.create_exclusive(
            self._get_record_path(self._generation), _serialise_record(self._expiry_time)
        )
        # A run that was suspended after listing can re-create a generation that a later holder has deleted.
        if not is_created or self._list_generations()[-1] != self._generation:
            raise LeaseHeldError("a process that is starting")
        for generation in generations:
            file_system.remove_path(self._get_record_path(generation))
        self._closed = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_closed, daemon=True)
        self._renewal_thread.start()

    def verify_ownership(self) -> None:
        if time.time() >= self._expiry_time:
            raise CfsparkError(f"The lease {self._directory} was not renewed within {LEASE_SECONDS:g} s. Run again.")

    def close(self) -> None:
        self._closed.set()
        self._renewal_thread.join()
        self._write_expiry_time(0)

    def _renew_until_closed(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            self._write_expiry_time(time.time() + LEASE_SECONDS)

    def _write_expiry_time(self, expiry_time: float) -> None:
        """An expired lease is never written again, because another run may hold the next generation."""
        if time.time() >= self._expiry_time:
            return
        try:
            self._file_system.write_text(self._get_record_path(self._generation), _serialise_record(expiry_time))
        except Exception as error:
            log.warning("Cannot update the lease %s: %s", self._directory, str(error).splitlines()[0])
            return
        if time.time() < self._expiry_time:
            self._expiry_time = expiry_time

    def _list_generations(self) -> list[int]:
        return sorted(int(name.removesuffix(".json")) for name in self._file_system.list_directory(self._directory))

    def _get_record_path(self, generation: int) -> str:
        return f"{self._directory}/{generation}.json"


def _serialise_record(expiry_time: float) -> str:
    return LeaseRecord(holder=_describe_process(), expiry_time=expiry_time).model_dump_json()


def _describe_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"
