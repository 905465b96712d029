"""Progress of a stage: a bar on a terminal, and a log line anywhere else."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from cfspark.engine.rdd import get_task_counts

log = logging.getLogger(__name__)

REFRESH_SECONDS = 0.3


@contextmanager
def show_progress(spark: SparkSession, title: str) -> Iterator[None]:
    """Show the progress of Spark's running tasks under `title` until the block ends."""
    if not sys.stderr.isatty():
        log.info("%s ...", title)
        yield
        return
    columns = TextColumn(title), BarColumn(), TimeElapsedColumn()
    finished = threading.Event()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(title, total=None)

        def poll_task_counts() -> None:
            while not finished.wait(REFRESH_SECONDS):
                completed_count, total_count = get_task_counts(spark)
                progress.update(task_id, completed=completed_count, total=total_count + 1)

        thread = threading.Thread(target=poll_task_counts, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
