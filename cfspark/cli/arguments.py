"""The commands and their arguments. This module imports nothing heavy, so that `--help` is immediate."""

import argparse
from datetime import date
from typing import NoReturn

from cfspark.errors import InputError
from cfspark.schemas import ORPHAN_RETENTION_HOURS

STAGE_COMMANDS = {
    "run": "run all stages: ingest, train, neighbours, recommend, publish",
    "ingest": "load new events, and store the release's interactions",
    "train": "fit the factors and the ranker",
    "neighbours": "find each item's neighbours",
    "recommend": "build each user's list",
    "publish": "check the release and make it live",
}
COLUMN_ROLES = "user", "item", "value", "time"
EPILOG = "exit codes: 0 success, 1 a failure that a retry may fix, 2 bad settings or input, 3 release refused"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command line. It raises InputError for a bad argument."""
    parser = _Parser(prog="cfspark", description="A nightly recommender on Spark and Delta.", epilog=EPILOG)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str, *, reads_events: bool = False, locks: bool = False) -> _Parser:
        command = subparsers.add_parser(
            name, help=description, description=description, epilog=EPILOG, allow_abbrev=False
        )
        command.add_argument("--root", metavar="DIR", help="directory or URI of the tables")
        command.add_argument("--config", metavar="FILE", help="TOML settings; by default those last used with the root")
        command.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, such as lists.n=20"
        )
        command.add_argument(
            "--date", type=_parse_date, metavar="YYYY-MM-DD", help="the last day to use; default today"
        )
        if reads_events:
            command.add_argument(
                "path", nargs="?", metavar="PATH", help="events: a file, directory, glob or Delta table"
            )
            for role in COLUMN_ROLES:
                command.add_argument(f"--{role}", metavar="COL", help=f"the {role} column, if it has no usual name")
        if locks:
            command.add_argument(
                "--wait", type=float, default=0, metavar="SECONDS", help="how long to wait for another writer"
            )
        return command

    def add_export_command(name: str, description: str) -> _Parser:
        command = add_command(name, description, locks=True)
        command.add_argument("destination", metavar="DEST", help="the directory to write")
        command.add_argument("--format", choices=["parquet", "jsonl", "csv"], default="parquet")
        return command

    add_command("demo", "run the whole job on the Complete Journey grocery data", locks=True)
    command = add_command("init", "inspect events and write a commented config", reads_events=True)
    command.add_argument("--output", default="cfspark.toml", metavar="FILE", help="default: cfspark.toml")
    for name, description in STAGE_COMMANDS.items():
        command = add_command(name, description, reads_events=True, locks=True)
        if name in ("run", "publish"):
            command.add_argument("--force", metavar="REASON", help="publish despite a failed check, and record why")
            command.add_argument("--no-publish", action="store_true", help="check the release, and do not make it live")
        if name == "publish":
            _add_release_argument(command, "the latest")

    command = add_command("show", "print a user's history and list, or an item's neighbours")
    command.add_argument("id", nargs="?", metavar="USER", help="with --placement: its user, item or group, if any")
    command.add_argument("--placement", metavar="NAME", help="print a list of this placement")
    command.add_argument("--market", help="the market of a list that is not a known user's")
    command.add_argument("--item", dest="is_item", action="store_true", help="the argument is an item's id or name")
    _add_release_argument(command)
    command = add_command("status", "describe a release")
    command.add_argument("--json", action="store_true")
    _add_release_argument(command)
    command = add_command("diff", "compare the settings, lists and scores of two releases")
    command.add_argument("first_release", nargs="?", metavar="A", help="default: the live release or its predecessor")
    command.add_argument("second_release", nargs="?", metavar="B", help="default: the latest or the live release")
    command.add_argument("--user", dest="user_id", metavar="USER", help="compare this user's lists")
    command = add_command("report", "write an HTML page on a release")
    _add_release_argument(command)
    command.add_argument("--output", default="cfspark-report.html", metavar="FILE", help="default: cfspark-report.html")

    command = add_command("evaluate", "score the model and the baselines on held-out events", reads_events=True)
    command.add_argument("--lists", metavar="PATH", help="also score another system's (user, item, rank) rows")
    command.add_argument("--live", action="store_true", help="instead, score the published lists by A/B variant")
    command = add_command("sweep", "search for better settings, and log the trials to MLflow", reads_events=True)
    command.add_argument("--output", metavar="FILE", help="also write the best config to this file")

    _add_release_argument(add_export_command("export", "write a release for readers without Spark"))
    command = add_export_command("predict", "predict ratings or scores for (user, item) pairs")
    command.add_argument("--pairs", required=True, metavar="PATH")
    add_export_command("fold-in", "write vectors and lists for events since the live release, without retraining")
    command = add_export_command("similar", "write the nearest items or users by their factors")
    command.add_argument("--of", choices=["items", "users"], default="items")

    add_command("rollback", "make the previous release live again", locks=True)
    command = add_command("retract", "stop counting a loaded file or directory", locks=True)
    command.add_argument("file", metavar="PATH")
    command = add_command("maintain", "drop old releases, compact and vacuum", locks=True)
    command.add_argument(
        "--retain-hours",
        type=float,
        default=ORPHAN_RETENTION_HOURS,
        metavar="H",
        help="keep unused files for readers this long, rounded up to whole hours",
    )
    command = add_command("erase", "delete users from every table, and keep them out", locks=True)
    command.add_argument("ids", nargs="*", metavar="USER")
    command.add_argument("--file", metavar="PATH", help="a file with one user id on each line")
    add_command("doctor", "check Java, Spark, Delta, the storage and the executors' Python")
    subparsers.add_parser("jars", help="print Delta's jars, for spark-submit --jars")
    description = "write an archive of Python, cfspark and its dependencies, for spark-submit --archives"
    command = subparsers.add_parser("pack", help=description, description=description, epilog=EPILOG)
    command.add_argument("output", metavar="OUTPUT", help="the .tar.gz file to write")
    return parser


def _add_release_argument(command: argparse.ArgumentParser, default: str = "the live one") -> None:
    command.add_argument("--release", metavar="ID", help=f"a release's id or its beginning; by default {default}")


def _parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected YYYY-MM-DD, not {text!r}") from None
