import pytest

from kvcompact.memory.log_location import get_default_log_path
from tests.support.postgres import run_postgres_server


@pytest.fixture(scope="session")
def postgres():
    with run_postgres_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database. Emptying one is much faster than creating one."""
    postgres.execute_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres.format_url()


@pytest.fixture(params=["sqlite", "postgres"])
def log_location(request, monkeypatch):
    """The location of the default log, which is empty. The test runs once for each database."""
    if request.param == "sqlite":
        return get_default_log_path()
    url = request.getfixturevalue("postgres_url")
    monkeypatch.setenv("KVCOMPACT_STORE", url)
    return url


@pytest.fixture
def read_log_bytes(request, log_location):
    """Return a function that reads the files of the default log."""
    if isinstance(log_location, str):
        return request.getfixturevalue("postgres").read_database_files
    return lambda: b"".join(path.read_bytes() for path in log_location.parent.glob("conversations*"))
