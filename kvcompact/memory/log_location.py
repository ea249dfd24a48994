"""Resolve the location of the conversation log, which is a SQLite file or a PostgreSQL URL, and open its database."""

import os
import re
from pathlib import Path

from kvcompact.errors import ConfigError
from kvcompact.memory.database import Database, SqliteDatabase
from kvcompact.storage import expand_home, get_data_directory

STORE_VARIABLE = "KVCOMPACT_STORE"
# Text that was meant as a connection string. As a file name, it would expose its password.
_CONNECTION_STRING = re.compile(r"://|^\s*postgres[\w+]*:|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE)


def get_default_log_path() -> Path:
    return get_data_directory() / "conversations.sqlite3"


def resolve_location(location: str | Path | None = None) -> str | Path:
    """Return a URL as a string, or a file as a `Path`. The default is `$KVCOMPACT_STORE`, or else the default file."""
    text = str(os.environ.get(STORE_VARIABLE) or get_default_log_path() if location is None else location)
    if text.startswith(("postgresql://", "postgres://")):
        return text
    if not text or _CONNECTION_STRING.search(text):
        raise ConfigError("the conversation log must be the path of a SQLite file, or a URL with postgresql://")
    return Path(expand_home(text))


def open_database(location: str | Path | None) -> Database:
    """Connect to the database at `location` and migrate it. If `location` is None, the database is in memory."""
    url_or_path = None if location is None else resolve_location(location)
    if not isinstance(url_or_path, str):
        return SqliteDatabase(url_or_path)
    try:
        from kvcompact.memory.postgres import PostgresDatabase
    except ImportError as error:
        raise ConfigError(f"a PostgreSQL log needs `pip install 'kvcompact[postgres]'`: {error}") from None
    return PostgresDatabase(url_or_path)
