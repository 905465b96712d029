import pytest

from cfspark.storage.session_settings import pin_session_settings
from tests.ingest.source_directory import SourceDirectory


@pytest.fixture
def source_directory(spark, tmp_path):
    with pin_session_settings(spark, "UTC"):
        yield SourceDirectory(spark, tmp_path / "source")
