"""The manual's examples run, and its reference matches the code. Run this module to regenerate the reference."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from cfspark import Reader, cli, tracking
from cfspark.cli.arguments import build_parser
from cfspark.config import Config, build_config, get_section_types
from tests.support import PROJECT, make_daily_events, make_date

REFERENCE_PATH = PROJECT / "docs/configuration.md"
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]
REFERENCE_INTRODUCTION = """# Configuration

One TOML file, passed with `--config`. `--set KEY=VALUE` changes a key, such as `--set lists.n=20`; `sources.user` means
every source, and `sources.0.user` the first. Relative paths start from the working directory. This page is generated
from `cfspark/config/`."""
SECTION_TITLES = {
    "": "Top level",
    "sources": "`[[sources]]`",
    "placements": "`[placements.NAME]`",
    "variants": "`[variants.NAME]`",
}


def generate_reference():
    lines = [REFERENCE_INTRODUCTION]
    for name, section in get_section_types().items():
        title = SECTION_TITLES.get(name, f"`[{name}]`")
        lines += ["", f"## {title}", "", section.__doc__, "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [format_setting(key, field) for key, field in section.model_fields.items() if field.description]
    return "\n".join(lines) + "\n"


def format_setting(key, field):
    has_default = not field.is_required() and field.default not in (None, "", (), {})
    default = f"`{json.dumps(field.default)}`" if has_default else ""
    meaning, annotation = " ".join(field.description.split()).replace("|", "\\|"), str(field.annotation)
    if (choices := re.findall(r"'([\w-]+)'", annotation)) and not annotation.startswith(("<", "dict")):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{key}` | {default} | {meaning} |"


def read_code_blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(spark, *page_names):
    for page_name in page_names:
        namespace = {"spark": spark}
        for language, code in read_code_blocks(PROJECT / f"docs/{page_name}.md"):
            if language == "python":
                # The shared JVM has another working directory.
                exec(code.replace('"orders"', repr(str(Path("orders").resolve()))), namespace)
            elif language == "sh":
                for line in code.splitlines():
                    assert cli.main(shlex.split(line)[1:]) == 0, line


@pytest.fixture
def orders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracking, "get_tracking_uri", lambda *_: None)
    Path("orders").mkdir()
    for day in map(make_date, range(1, 6)):
        rows = [("customer_id", "sku", "quantity", "ordered_at"), *make_daily_events(day)]
        Path(f"orders/{day}.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))


def test_reference_is_current():
    assert REFERENCE_PATH.read_text() == generate_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_settings_are_valid(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for language, code in read_code_blocks(page):
        if language == "toml":
            assert build_config(tomllib.loads(code)) != Config()
        for line in re.findall(r"^cfspark (.*)", code.replace("\\\n", " "), re.MULTILINE):
            assert build_parser().parse_args(shlex.split(line, comments=True)).command


@pytest.mark.integration
def test_operating_examples_publish_export_and_erase(spark, orders):
    run_examples(spark, "operations", "tables")
    assert Reader("export").manifest["date"] == "2024-03-04" and len(Reader("export").recommend("u3")) == 10
    assert set(pd.read_parquet("fold-in/recommendations")["user"]) == {f"u{user}" for user in range(40)}
    run_examples(spark, "review")
    assert cli.main(["export", "--root", "cfspark-data", "export"]) == 0
    lists = pd.read_parquet("export/recommendations")
    assert "u7" not in set(lists["user"]) and "i3" not in set(lists["item"]) and lists["user"].nunique() == 39


@pytest.mark.integration
def test_modelling_examples_write_a_config_and_an_export(spark, orders):
    run_examples(spark, "own-data", "tuning", "library", "migration")
    assert pd.concat(map(pd.read_csv, Path("export/recommendations").glob("part-*")))["user"].nunique() == 40
    assert tomllib.loads(Path("best.toml").read_text())["model"]["reg"] in (3, 10)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference())
