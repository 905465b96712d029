"""The code blocks of docs/cluster.md, for tests that follow the manual."""

import re
import shutil
import subprocess

from tests.support import PROJECT

COMMAND_TIMEOUT_SECONDS = 1200


def read_manual_block(heading, **placeholders):
    """Return the first code block under `heading`, with each placeholder replaced by its value."""
    section = re.split(rf"^#+ {heading}\n", (PROJECT / "docs/cluster.md").read_text(), flags=re.MULTILINE)[1]
    code = re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]
    for placeholder, value in placeholders.items():
        assert placeholder in code, code
        code = code.replace(placeholder, str(value))
    return code


def create_submit_directory(directory):
    """Copy `jobs/` and `conf/` to `directory`, and write the manual's config there."""
    for name in ("jobs", "conf"):
        shutil.copytree(PROJECT / name, directory / name)
    (directory / "shop.toml").write_text(read_manual_block("Configure"))


def run_bash(script, directory, environment):
    """Run `script` with the manual's `submit_job` defined, until a command fails. `stdout` includes `stderr`."""
    command = ["bash", "-eu", "-c", read_manual_block("Define the submission") + script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=directory, env=environment, timeout=COMMAND_TIMEOUT_SECONDS, **pipes)
