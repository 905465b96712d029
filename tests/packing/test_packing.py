"""`cfspark pack`: what it selects, what it rejects, and the archive in another directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

import pytest

from cfspark import cli
from cfspark.errors import InputError
from cfspark.packing import archive, distributions
from cfspark.packing.shared_libraries import find_external_libraries
from tests.cluster_manual import create_submit_directory, read_manual_block, run_bash
from tests.support import PROJECT, SUBMIT_ENVIRONMENT

# Imports what cfspark imports lazily, and prints every file that the process has loaded and every module it compiled.
DESCRIBE_PROCESS = """
import json, sys
from importlib.machinery import SourceFileLoader

compiled, compile_source = [], SourceFileLoader.source_to_code

def record_compilation(loader, data, path, *arguments, **options):
    compiled.append(path)
    return compile_source(loader, data, path, *arguments, **options)

SourceFileLoader.source_to_code = record_compilation
import bz2, ctypes, lzma, sqlite3, ssl, zoneinfo
import deltalake, matplotlib.pyplot, mlflow, optuna, pandas, pyarrow as pa, scipy.linalg, xgboost
from cfspark.kernels.hashing import hash_ids

hash_ids(pa.array(["a"]))
zoneinfo.ZoneInfo("Europe/London")
mlflow.MlflowClient("sqlite:///mlflow.db").create_experiment("test")
modules = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
libraries = [line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps") if ".so" in line]
print(json.dumps({"files": [sys.executable, *filter(None, modules), *libraries], "compiled": compiled}))
"""
C_LIBRARY_NAMES = "ld-", "libc.", "libm.", "libdl.", "librt.", "libutil.", "libpthread.", "libresolv."


@pytest.fixture(scope="module")
def archive_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / "env.tar.gz"
    assert cli.main(["pack", str(path)]) == 0
    assert list(path.parent.iterdir()) == [path]
    yield path
    path.unlink()


@pytest.fixture
def install_distribution(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write_metadata(name, *requirements):
        (directory := tmp_path / f"{name}-1.dist-info").mkdir()
        lines = [f"Name: {name}", "Version: 1", *(f"Requires-Dist: {requirement}" for requirement in requirements)]
        (directory / "METADATA").write_text("\n".join(lines))
        return directory

    return write_metadata


@pytest.mark.parametrize(
    ("output", "expected_message"),
    [
        ("env.zip", "must end in .tar.gz"),
        ("hdfs:///env.tar.gz", "must be a local path"),
        ("missing/env.tar.gz", "missing of OUTPUT does not exist"),
        ("directory.tar.gz", "is a directory"),
    ],
)
def test_invalid_output_is_an_input_error(tmp_path, monkeypatch, capsys, output, expected_message):
    monkeypatch.chdir(tmp_path)
    Path("directory.tar.gz").mkdir()
    assert cli.main(["pack", output]) == 2
    assert expected_message in capsys.readouterr().err


def test_failure_keeps_the_previous_archive(tmp_path, monkeypatch):
    (path := tmp_path / "env.tar.gz").write_text("previous")
    monkeypatch.setattr(archive, "collect_package_files", lambda: {PurePosixPath("a.py"): tmp_path / "deleted.py"})
    monkeypatch.setattr(archive, "collect_interpreter_files", dict)
    monkeypatch.setattr(archive, "find_external_libraries", lambda _: {})
    assert cli.main(["pack", str(path)]) == 2
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


def test_requirements_follow_markers_and_extras(install_distribution):
    install_distribution("app", "Base[fast]", "pyspark", "absent; sys_platform == 'none'", "absent; extra == 'docs'")
    install_distribution("base", "app", "accelerator; extra == 'fast'")
    install_distribution("accelerator")
    assert distributions.resolve_distributions("app").keys() == {"app", "base", "accelerator"}


@pytest.mark.parametrize("problem", ["is not installed", "editable mode", "no RECORD file"])
def test_dependency_that_cannot_be_packed_is_named(install_distribution, problem):
    install_distribution("cfspark", "dependency").joinpath("RECORD").write_text("cfspark-1.dist-info/METADATA,,")
    if problem != "is not installed":
        origin = {"url": "file:///source", "dir_info": {"editable": problem == "editable mode"}}
        install_distribution("dependency").joinpath("direct_url.json").write_text(json.dumps(origin))
    with pytest.raises(InputError, match=f"dependency .*{problem}"):
        distributions.collect_package_files()


def test_package_files_are_the_checkout_and_its_runtime_dependencies():
    files = distributions.collect_package_files()
    assert files[PurePosixPath("cfspark/engine/log4j2.properties")].is_relative_to(PROJECT / "cfspark")
    top_level_names = {name.parts[0] for name in files}
    assert top_level_names >= {"numba", "llvmlite", "delta", "mlflow"}
    assert not top_level_names & {"pyspark", "py4j", "pytest", "mypy", "..", "_editable_impl_cfspark.pth"}


def test_external_libraries_exclude_the_c_library_and_packed_files():
    binary = next(path for name, path in distributions.collect_package_files().items() if name.name == "libxgboost.so")
    libraries = find_external_libraries([binary])
    assert "libstdc++.so.6" in libraries and "libc.so.6" not in libraries
    assert "libstdc++.so.6" not in find_external_libraries([binary, libraries["libstdc++.so.6"]])


@pytest.mark.slow
def test_unpacked_archive_loads_only_its_own_files_and_the_c_library(archive_path, tmp_path):
    (prefix := tmp_path / "another directory").mkdir()
    subprocess.run(["tar", "--touch", "-xf", archive_path, "-C", prefix], check=True)
    (tmp_path / "env").symlink_to(prefix)
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "MLFLOW_DISABLE_TELEMETRY": "true"}
    output = subprocess.check_output(["./env/bin/python", "-c", DESCRIBE_PROCESS], cwd=tmp_path, env=environment)
    process = json.loads(output.splitlines()[-1])
    external_files = {path for path in map(Path, process["files"]) if not path.is_relative_to(prefix)}
    assert not {path for path in external_files if not path.name.startswith(C_LIBRARY_NAMES)}
    assert process["compiled"] == []
    shutil.rmtree(prefix)


@pytest.mark.slow
def test_standalone_executors_use_the_archive(archive_path, tmp_path):
    create_submit_directory(tmp_path)
    (tmp_path / "shop.toml").write_text(f'root = "{tmp_path}/root"')
    (tmp_path / "env.tar.gz").symlink_to(archive_path)
    environment = os.environ | SUBMIT_ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = read_manual_block("A standalone cluster", **{"spark://HOST:7077": "'local-cluster[1,2,4096]'"})
    result = run_bash(script, tmp_path, environment)
    assert result.returncode == 0, result.stdout[-5000:]
    (executor_line,) = [line for line in result.stdout.splitlines() if line.startswith("ok  Executor")]
    assert executor_line.endswith("/env")
