"""The contract of both `Lease` implementations, between real processes."""

import os
import signal
import subprocess
import sys
import time

import pytest

from cfspark.errors import CfsparkError
from cfspark.filesystem import LocalFileSystem
from cfspark.storage import lease
from cfspark.storage.lease import LeaseHeldError, lock_directory, lock_root
from cfspark.storage.table_store import TableStore

# Takes the lease as soon as its standard input has a line, and holds it until that input closes.
CONTENDER = """
import sys
from cfspark.filesystem import LocalFileSystem
from cfspark.storage import lease

directory, implementation, lease.LEASE_SECONDS = sys.argv[1], sys.argv[2], 3.0
lease.is_local = lambda path: implementation == "file lock"
print("ready", flush=True)
input()
try:
    with lease.lock_directory(LocalFileSystem(), directory, ["lease"]):
        print("acquired", flush=True)
        sys.stdin.read()
except lease.LeaseHeldError:
    print("refused", flush=True)
"""


@pytest.fixture(params=["file lock", "expiring"])
def implementation(request, monkeypatch):
    monkeypatch.setattr(lease, "is_local", lambda path: request.param == "file lock")
    monkeypatch.setattr(lease, "POLL_INTERVAL_SECONDS", 0.05)
    return request.param


def test_one_of_several_processes_wins_and_its_lease_ends_when_it_is_killed(tmp_path, implementation):
    command = [sys.executable, "-c", CONTENDER, tmp_path, implementation]
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
        "bufsize": 1,
    }
    processes = [subprocess.Popen(command, **options) for _ in range(3)]
    try:
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
        for process in processes:
            process.stdin.write("\n")
        outcomes = [process.stdout.readline().strip() for process in processes]
        assert sorted(outcomes) == ["acquired", "refused", "refused"]
        holder = processes[outcomes.index("acquired")]
        with pytest.raises(LeaseHeldError, match=f"Another run is writing to {tmp_path}: process {holder.pid} "):
            lock_directory(LocalFileSystem(), str(tmp_path), ["lease"]).__enter__()
        os.killpg(holder.pid, signal.SIGKILL)
        with lock_directory(LocalFileSystem(), str(tmp_path), ["lease"], wait_seconds=60) as verify_lease:
            verify_lease()
    finally:
        for process in processes:
            process.communicate()


def test_parallel_stages_exclude_other_writers_but_not_each_other(tmp_path, implementation):
    first, second, third = (TableStore(str(tmp_path), None) for _ in range(3))
    with lock_root(first, names=["neighbours"]):
        with pytest.raises(LeaseHeldError):
            lock_root(third).__enter__()
        with lock_root(second, names=["train"]), pytest.raises(LeaseHeldError):
            lock_root(third, names=["train"]).__enter__()
    with lock_root(third):
        third.remove_record("anything")


def test_holder_of_an_expired_lease_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "is_local", lambda path: False)
    store, later_time = TableStore(str(tmp_path), None), time.time() + 2 * lease.LEASE_SECONDS
    with lock_root(store):
        monkeypatch.setattr(time, "time", lambda: later_time)
        with lock_root(TableStore(str(tmp_path), None)), pytest.raises(CfsparkError, match="was not renewed"):
            store.write_record("ledger/1", [])


def test_expiring_lease_is_renewed_while_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWALS_PER_LEASE", lease.LEASE_SECONDS * 100)
    held_lease = lease.ExpiringLease(LocalFileSystem(), str(tmp_path))
    first_record, deadline = (tmp_path / "1.json").read_text(), time.monotonic() + 60
    while (tmp_path / "1.json").read_text() == first_record:
        assert time.monotonic() < deadline
    held_lease.close()
    lease.ExpiringLease(LocalFileSystem(), str(tmp_path)).close()
    assert os.listdir(tmp_path) == ["2.json"]
