import os
import shutil
import subprocess
import sys
from pathlib import Path

import cfspark

WORKER_SCRIPT = """
import pyarrow as pa, cfspark
from cfspark.kernels.hashing import hash_ids
print(cfspark.__file__, len(set(hash_ids(pa.array(["u-Aa", "u-BB", ""])))))
"""


def test_kernels_compile_from_zip_archive_without_writable_cache(tmp_path):
    package_directory = Path(cfspark.__file__).parent
    shutil.copytree(package_directory, tmp_path / "source/cfspark", ignore=shutil.ignore_patterns("__pycache__"))
    archive = shutil.make_archive(tmp_path / "cfspark", "zip", tmp_path / "source")
    regular_file = tmp_path / "file"  # Even root cannot create a directory under a regular file.
    regular_file.touch()
    cache_variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(regular_file))
    environment = os.environ | cache_variables | {"PYTHONPATH": archive}
    command = [sys.executable, "-c", WORKER_SCRIPT]
    worker = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert worker.stdout.split() == [f"{archive}/cfspark/__init__.py", "3"], worker.stderr
    assert "NUMBA_CACHE_DIR" in worker.stderr
