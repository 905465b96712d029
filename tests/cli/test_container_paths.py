"""Locations that YARN deletes with the driver's container."""

import pytest

from cfspark import cli


@pytest.fixture(autouse=True)
def enter_container(tmp_path, monkeypatch):
    (directory := tmp_path / "container").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("CONTAINER_ID", "container_1700000000000_0001_01_000001")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run --root data", "root"),
        ("export --root ../data export", "DEST"),
        ("sweep --root ../data --output a", "--output"),
    ],
)
def test_location_in_the_container_is_rejected(capsys, command, name):
    assert cli.main(command.split()) == 2
    message = capsys.readouterr().err
    assert message.startswith(f"error: {name} ") and "YARN container" in message


def test_location_outside_the_container_is_accepted(capsys):
    assert cli.main(["status", "--root", "../data"]) == 2
    assert "does not exist" in capsys.readouterr().err
