"""The rule that import-linter cannot express, because it concerns attributes instead of imports."""

import re

from tests.support import PROJECT

NON_PUBLIC_SPARK_API = re.compile(r"\._j(vm|df|sc|sparkSession)\b|\.sparkContext\b|(?<!engine)\.rdd\b|pyspark\.core")


def test_only_the_engine_uses_rdds_and_non_public_spark_apis():
    package = PROJECT / "cfspark"
    users = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if NON_PUBLIC_SPARK_API.search(path.read_text())
    }
    assert users - {"ml.py"} == {"engine"}
