"""Create `format_1.tar.gz`: a root, an export and saved models as cfspark 0.1.0 stores them, from synthetic events.

Run it with the Python of an environment that has commit 01f6cde installed. Stored records contain absolute paths, so
the script works in the neutral directory `/srv/shop`, which must not exist, and removes it afterwards.
"""

import json
import os
import random
import shutil
import tarfile
from importlib.metadata import version
from pathlib import Path

from cfspark import Reader, cli, session
from cfspark.ml import ALS
from cfspark.pyfunc import save_model

DIRECTORY = Path("/srv/shop")
ARCHIVE = Path(__file__).resolve().with_name("format_1.tar.gz")
MODIFICATION_TIME = 1_709_900_000
ERASED_USER = "u-erased-7731"
CONFIG = f"""
root = "{DIRECTORY}/root"
sources = [{{ path = "{DIRECTORY}/events" }}]
items = {{ path = "{DIRECTORY}/items.csv", group = "category" }}
model = {{ rank = 4 }}
neighbours = {{ k = 5 }}
lists = {{ n = 3, blocked = ["i0"], max_per_group = 2 }}
sweep = {{ grid = {{ "model.reg" = [3, 30] }} }}
tracking = {{ enabled = false }}
"""


def write_file(name, lines):
    path = DIRECTORY / name
    path.write_text("\n".join(lines) + "\n")
    os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))


def write_events(name, rows):
    write_file(f"events/{name}", ["user,item,value,time", *rows])


def generate_events(day):
    """Return two purchases for each of 40 users, who form three clusters."""
    generator = random.Random(day)
    users = [*range(40)] * 2
    return [f"u{user},i{(user + 3 * generator.randrange(10)) % 30},1,2024-03-0{day} 12:{user:02}:00" for user in users]


def run_command(*arguments):
    assert cli.main([*arguments, "--config", "config.toml"]) == 0


def create_root():
    write_file("config.toml", [CONFIG])
    write_file("items.csv", ["id,name,category", *(f"i{item},Item {item},c{item % 6}" for item in range(30))])
    for day in (1, 2, 3):
        write_events(f"2024-03-0{day}.csv", generate_events(day))
    write_events("mixed.csv", [f"{ERASED_USER},i1,1,2024-03-01", "u1,i4,many,2024-03-01", "u2,i5,1,2024-03-01"])
    write_events("corrected.csv", ["u3,i6,100,2024-03-02"])
    write_events("retracted.csv", ["u4,i7,50,2024-03-02"])
    run_command("run", "--date", "2024-03-03")
    write_events("2024-03-04.csv", generate_events(4))
    write_events("copy.csv", generate_events(2))
    write_events("corrected.csv", ["u3,i6,1,2024-03-02"])
    run_command("retract", "events/retracted.csv", "--date", "2024-03-04")
    run_command("run", "--date", "2024-03-04")
    run_command("erase", ERASED_USER)
    run_command("sweep", "--date", "2024-03-04")
    run_command("evaluate", "--date", "2024-03-04")


def create_serving_files():
    run_command("export", "export")
    save_model("export", "model")
    spark = session.start()
    pairs = spark.range(60).selectExpr("id % 7 AS user", "id % 11 AS item", "1.0 AS rating")
    ml_model = ALS(rank=2, implicitPrefs=True).fit(pairs)
    ml_model.save(str(DIRECTORY / "ml_model"))
    reader = Reader("export")
    expected = {
        "recommend": {user: reader.recommend(user) for user in ("u1", "u7", "unknown")},
        "similar": {"i1": reader.similar("i1")},
        "recommend_from": reader.recommend_from(["i1", "i4"], 3),
        "ml_predictions": sorted(ml_model.transform(pairs).select("user", "item", "prediction").collect()),
    }
    write_file("expected.json", [json.dumps(expected)])


def remove_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    assert version("cfspark") == "0.1.0"
    DIRECTORY.mkdir()
    (DIRECTORY / "events").mkdir()
    os.chdir(DIRECTORY)
    try:
        create_root()
        create_serving_files()
        with tarfile.open(ARCHIVE, "w:gz") as archive:
            archive.add(DIRECTORY, ".", filter=remove_owner)
    finally:
        shutil.rmtree(DIRECTORY)
