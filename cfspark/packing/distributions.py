"""The installed files of cfspark and of its runtime dependencies."""

from collections.abc import Iterator
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cfspark.errors import InputError

# Spark puts its own copies on PYTHONPATH, and they must match its jars.
PROVIDED_DISTRIBUTIONS = {"pyspark", "py4j"}
EXCLUDED_NAMES = {"..", "__pycache__", "tests", "direct_url.json"}  # `..` leads to console scripts and data files
EXCLUDED_DIRECTORIES = "mlflow/server/js", "pyarrow/include"
PACKAGE_DIRECTORY = Path(__file__).parents[1]


def collect_package_files() -> dict[PurePosixPath, Path]:
    """Return the files to pack, by their path relative to `site-packages`.

    Raises:
        InputError: A dependency is missing, is installed in editable mode, or has no list of its files.
    """
    files: dict[PurePosixPath, Path] = {}
    for name, installed in resolve_distributions("cfspark").items():
        files |= dict(_list_own_files(installed) if name == "cfspark" else _list_dependency_files(installed))
    return {
        name: path
        for name, path in files.items()
        if EXCLUDED_NAMES.isdisjoint(name.parts) and not str(name).startswith(EXCLUDED_DIRECTORIES) and path.is_file()
    }


def resolve_distributions(root_name: str) -> dict[str, Distribution]:
    """Return `root_name` and its transitive requirements on this platform, by canonical name.

    Raises:
        InputError: One of them is not installed.
    """
    distributions = {}
    pending = [(root_name, "")]
    visited = set()
    while pending:
        name, extra = pending.pop()
        if name in PROVIDED_DISTRIBUTIONS or (name, extra) in visited:
            continue
        visited.add((name, extra))
        try:
            distributions[name] = distribution(name)
        except PackageNotFoundError:
            raise InputError(f"The required package {name} is not installed. Install it with pip.") from None
        for requirement in map(Requirement, distributions[name].requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), value) for value in ("", *requirement.extras)]
    return distributions


def _list_own_files(installed: Distribution) -> Iterator[tuple[PurePosixPath, Path]]:
    """The record of an editable installation lists a .pth file instead of the modules."""
    for path in PACKAGE_DIRECTORY.rglob("*"):
        yield PurePosixPath(path.relative_to(PACKAGE_DIRECTORY.parent)), path
    for name, path in _list_recorded_files(installed):
        if name.parts[0].endswith(".dist-info"):
            yield name, path


def _list_dependency_files(installed: Distribution) -> Iterator[tuple[PurePosixPath, Path]]:
    if getattr(getattr(installed.origin, "dir_info", None), "editable", False):
        raise InputError(f"The package {installed.name} is installed in editable mode. Install it without --editable.")
    return _list_recorded_files(installed)


def _list_recorded_files(installed: Distribution) -> Iterator[tuple[PurePosixPath, Path]]:
    if not (files := installed.files):
        raise InputError(
            f"The package {installed.name} has no RECORD file. Install it with pip in a virtual environment."
        )
    for file in files:
        yield PurePosixPath(file), Path(file.locate())
