"""A seeded state machine over file operations, against a model that knows which events were delivered."""

import random
from collections import Counter
from itertools import count

import pytest

from tests.ingest.memory_source import MemorySource, Row

STEP_COUNT = 25
ROLLING_BATCH_COUNT = 4


class FileOperations:
    """Each operation changes the files as a producer would, and records which events it delivers or corrects."""

    def __init__(self, seed, has_times):
        self.random = random.Random(seed)
        self.has_times = has_times
        self.source = MemorySource()
        self.delivered = set()
        self.corrected = set()
        self.numbers = count(1)
        self.rolling_batches = []
        self.table_rows = []
        self.plain_names = []  # the files whose events are in no other file, apart from unchanged copies
        self.history = []

    def create_batch(self):
        numbers = [next(self.numbers) for _ in range(self.random.randint(12, 20))]
        return [Row(f"u{number}", f"i{number % 7}", 1.0, 10 * number if self.has_times else None) for number in numbers]

    def create_name(self, suffix=".csv"):
        return f"{self.random.choice(['', 'archive/'])}{self.random.randrange(10**9)}{suffix}"

    def choose_file(self):
        if not self.plain_names:
            self.add_file()
            self.load_files()
        return self.random.choice(self.plain_names)

    def add_file(self):
        self.plain_names.append(self.create_name())
        self.source.write_file(self.plain_names[-1], self.create_batch())

    def append_rows(self):
        name = self.choose_file()
        self.source.write_file(name, self.source.get_rows(name) + self.create_batch())

    def touch_file(self):
        name = self.choose_file()
        self.source.write_file(name, self.source.get_rows(name)[::-1])

    def copy_file(self):
        self.source.write_file(self.create_name(), self.source.get_rows(self.choose_file()))

    def move_file(self, suffix=".csv"):
        name = self.choose_file()
        self.plain_names[self.plain_names.index(name)] = new_name = self.create_name(suffix)
        self.source.move_file(name, new_name)

    def move_and_compress_file(self):
        self.move_file(".csv.gz")

    def compress_file(self):
        name = self.choose_file()
        if not name.endswith(".gz"):
            self.plain_names[self.plain_names.index(name)] = f"{name}.gz"
            self.source.write_file(f"{name}.gz", self.source.files.pop(name)[1])

    def delete_file(self):
        self.plain_names.remove(name := self.choose_file())
        del self.source.files[name]

    def correct_file(self):
        """Change one value and delete one row that is neither the first nor the last."""
        name = self.choose_file()
        self.load_files()
        rows = sorted(self.source.get_rows(name), key=lambda row: row.time or 0)
        self.corrected.add(rows.pop(self.random.randrange(1, len(rows) - 1)))
        self.corrected.add(changed := rows.pop(self.random.randrange(len(rows))))
        self.source.write_file(name, [*rows, changed._replace(value=float(next(self.numbers)))])
        self.load_files()

    def compact_files(self):
        names = {self.choose_file() for _ in range(3)}
        rows = [row for name in sorted(names) for row in self.source.files.pop(name)[1]]
        self.plain_names = [name for name in self.plain_names if name not in names] + [self.create_name(".parquet")]
        self.source.write_file(self.plain_names[-1], rows)

    def overwrite_parts_with_all_history(self):
        self.table_rows += self.create_batch()
        self.random.shuffle(self.table_rows)
        self.source.files = {name: file for name, file in self.source.files.items() if not name.startswith("table/")}
        part_count, suffix = self.random.randint(1, 3), self.random.choice(["", f"-{next(self.numbers)}"])
        for part in range(part_count):
            self.source.write_file(f"table/part-{part}{suffix}.csv", self.table_rows[part::part_count])

    def overwrite_today(self):
        """Without times this is unambiguous only if the previous content is archived."""
        if "today.csv" in self.source.files and (not self.has_times or self.random.random() < 0.3):
            self.source.move_file("today.csv", self.create_name())
        self.source.write_file("today.csv", self.create_batch() + self.create_late_events())

    def overwrite_rolling_export(self):
        if self.has_times:
            self.rolling_batches = [*self.rolling_batches, self.create_batch()][-ROLLING_BATCH_COUNT:]
            earlier_rows = self.source.get_rows("rolling.csv") if "rolling.csv" in self.source.files else []
            rows = [row for row in earlier_rows if row.time >= self.rolling_batches[0][0].time]
            self.source.write_file("rolling.csv", rows + self.rolling_batches[-1] + self.create_late_events())

    def create_late_events(self):
        number = next(self.numbers)
        if self.has_times and self.random.random() < 0.3:
            return [Row(f"u{number}", "late", 1.0, 10 * self.random.randrange(1, number) + 5)]
        return []

    def load_files(self):
        self.history.append("load")
        previous_count = self.source.count_events().total()
        load = self.source.load_files()
        self.delivered |= {row for _, rows in self.source.files.values() for row in rows}
        counts, expected = self.source.count_events(), Counter(self.delivered - self.corrected)
        assert (counts - expected, expected - counts) == ({}, {}), self.history
        if load:
            assert counts.total() - previous_count == load.kept_count - sum(load.withdrawn_counts.values())
        assert self.source.load_files() is None and not self.source.read_names


OPERATIONS = [
    "add_file",
    "append_rows",
    "touch_file",
    "copy_file",
    "move_file",
    "move_and_compress_file",
    "compress_file",
    "delete_file",
    "correct_file",
    "compact_files",
    "overwrite_parts_with_all_history",
    "overwrite_today",
    "overwrite_rolling_export",
]


@pytest.mark.parametrize("load_probability", [1, 0.4])
@pytest.mark.parametrize("has_times", [True, False])
def test_each_delivered_event_counts_once(has_times, load_probability):
    for seed in range(40):
        operations = FileOperations(seed, has_times)
        for _ in range(STEP_COUNT):
            operations.history.append(operations.random.choice(OPERATIONS))
            getattr(operations, operations.history[-1])()
            if operations.random.random() < load_probability:
                operations.load_files()
        operations.load_files()
