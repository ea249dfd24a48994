"""The schema of the conversation log, as a sequence of migrations per database. Released migrations must not change."""

from collections.abc import Sequence

from kvcompact.errors import StorageError

# A SQLite file's `user_version` is the number of these scripts that have been applied to it.
MIGRATIONS = (
    """
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        parent INTEGER,
        key BLOB NOT NULL,
        record TEXT NOT NULL,
        arrived TEXT
    );
    CREATE INDEX messages_by_key ON messages (key);
    CREATE INDEX messages_by_parent ON messages (parent);
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        tip INTEGER NOT NULL,
        length INTEGER NOT NULL,
        created TEXT NOT NULL,
        updated TEXT NOT NULL,
        settings TEXT NOT NULL,
        instructions BLOB NOT NULL
    );
    CREATE INDEX sessions_by_tip ON sessions (tip);
    CREATE TABLE instructions (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        since INTEGER NOT NULL,
        records TEXT NOT NULL
    );
    CREATE INDEX instructions_by_session ON instructions (session);
    CREATE TABLE queries (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        raw INTEGER NOT NULL,
        sent INTEGER NOT NULL,
        spent INTEGER NOT NULL
    );
    CREATE INDEX queries_by_session ON queries (session);
    CREATE TABLE chunks (
        id INTEGER PRIMARY KEY,
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
        settings TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX chunks_by_message ON chunks (message, settings);
    CREATE TABLE embeddings (
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
        model TEXT NOT NULL,
        vectors BLOB NOT NULL,
        PRIMARY KEY (message, model)
    )
    """,
    """
    CREATE TABLE bookmarks (
        id TEXT PRIMARY KEY,
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
        session TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX bookmarks_by_message ON bookmarks (message);
    CREATE INDEX bookmarks_by_session ON bookmarks (session)
    """,
    # `owners.request` is a second id whose deletion removes the row. NULL `instructions` retain every earlier version.
    # `messages.author` is the only owner of the fields outside SHARED_FIELDS, or NULL if they have several.
    """
    CREATE TABLE owners (
        id TEXT NOT NULL,
        message INTEGER NOT NULL REFERENCES messages,
        session TEXT NOT NULL,
        length INTEGER NOT NULL,
        instructions BLOB,
        request TEXT,
        UNIQUE (id, message, session, instructions)
    );
    CREATE INDEX owners_by_message ON owners (message);
    CREATE INDEX owners_by_session ON owners (session);
    CREATE INDEX owners_by_request ON owners (request) WHERE request NOTNULL;
    ALTER TABLE instructions ADD COLUMN digest BLOB;
    ALTER TABLE queries ADD COLUMN prefilled INTEGER;
    ALTER TABLE queries ADD COLUMN full_prefilled INTEGER;
    ALTER TABLE messages ADD COLUMN author TEXT;
    CREATE INDEX messages_by_author ON messages (author) WHERE author NOTNULL;
    UPDATE instructions SET digest = (SELECT instructions FROM sessions WHERE id = session)
        WHERE rowid IN (SELECT max(rowid) FROM instructions GROUP BY session);
    WITH RECURSIVE depths (message, length) AS (
        SELECT id, 1 FROM messages WHERE parent ISNULL
        UNION ALL SELECT id, length + 1 FROM depths JOIN messages ON parent = message
    ) INSERT INTO owners (id, message, session, length)
        SELECT id, message, session, length FROM depths JOIN bookmarks USING (message);
    INSERT INTO owners (id, message, session, length) SELECT id, tip, id, length FROM sessions
        WHERE NOT EXISTS (SELECT 1 FROM bookmarks WHERE session = sessions.id AND message = tip);
    UPDATE bookmarks SET record = json_set(record, '$.item_digest', json((
        SELECT json_extract(item.record, '$.digest') FROM bookmarks AS item
        WHERE item.id = json_extract(bookmarks.record, '$.item')
    ))) WHERE json_extract(record, '$.item') != ''
    """,
)

# The table `log_versions` has one row per applied script. The other tables have SQLite's columns in the same order,
# and `rowid`, which SQLite adds by itself. Records are TEXT, because JSONB rejects NUL and unpaired surrogates.
# Text and vectors have no statistics, because `pg_statistic` would keep samples of them after their deletion.
POSTGRES_MIGRATIONS = (
    """
    CREATE EXTENSION IF NOT EXISTS vector;
    CREATE TABLE messages (
        id BIGSERIAL PRIMARY KEY,
        parent BIGINT,
        key BYTEA NOT NULL,
        record TEXT NOT NULL,
        arrived TEXT,
        author TEXT
    );
    CREATE INDEX messages_by_key ON messages (key, id);
    CREATE INDEX messages_by_parent ON messages (parent);
    CREATE INDEX messages_by_author ON messages (author) WHERE author NOTNULL;
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        tip BIGINT NOT NULL,
        length INTEGER NOT NULL,
        created TEXT NOT NULL,
        updated TEXT NOT NULL,
        settings TEXT NOT NULL,
        instructions BYTEA NOT NULL,
        rowid BIGSERIAL UNIQUE
    );
    CREATE INDEX sessions_by_tip ON sessions (tip);
    CREATE TABLE instructions (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        since INTEGER NOT NULL,
        records TEXT NOT NULL,
        digest BYTEA,
        rowid BIGSERIAL PRIMARY KEY
    );
    CREATE INDEX instructions_by_session ON instructions (session);
    CREATE TABLE queries (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        raw BIGINT NOT NULL,
        sent BIGINT NOT NULL,
        spent BIGINT NOT NULL,
        prefilled BIGINT,
        full_prefilled BIGINT,
        rowid BIGSERIAL PRIMARY KEY
    );
    CREATE INDEX queries_by_session ON queries (session);
    CREATE TABLE chunks (
        id BIGSERIAL PRIMARY KEY,
        message BIGINT NOT NULL REFERENCES messages ON DELETE CASCADE,
        settings TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX chunks_by_message ON chunks (message);
    CREATE TABLE embeddings (
        message BIGINT NOT NULL REFERENCES messages ON DELETE CASCADE,
        model TEXT NOT NULL,
        vectors HALFVEC NOT NULL,
        rowid BIGSERIAL PRIMARY KEY,
        UNIQUE (message, model)
    );
    CREATE TABLE bookmarks (
        id TEXT PRIMARY KEY,
        message BIGINT NOT NULL REFERENCES messages ON DELETE CASCADE,
        session TEXT NOT NULL,
        record TEXT NOT NULL,
        rowid BIGSERIAL UNIQUE
    );
    CREATE INDEX bookmarks_by_message ON bookmarks (message);
    CREATE INDEX bookmarks_by_session ON bookmarks (session);
    CREATE TABLE owners (
        id TEXT NOT NULL,
        message BIGINT NOT NULL REFERENCES messages,
        session TEXT NOT NULL,
        length INTEGER NOT NULL,
        instructions BYTEA,
        request TEXT,
        rowid BIGSERIAL PRIMARY KEY,
        UNIQUE (id, message, session, instructions)
    );
    CREATE INDEX owners_by_message ON owners (message);
    CREATE INDEX owners_by_session ON owners (session);
    CREATE INDEX owners_by_request ON owners (request) WHERE request NOTNULL;
    CREATE TABLE deletions (id BIGINT PRIMARY KEY, owners TEXT[] NOT NULL, groups TEXT[] NOT NULL);
    ALTER TABLE messages ALTER record SET STATISTICS 0;
    ALTER TABLE instructions ALTER records SET STATISTICS 0;
    ALTER TABLE chunks ALTER record SET STATISTICS 0;
    ALTER TABLE embeddings ALTER vectors SET STATISTICS 0;
    ALTER TABLE bookmarks ALTER record SET STATISTICS 0
    """,
)


def get_pending_migrations(migrations: Sequence[str], version: int, log_name: str) -> list[tuple[int, str]]:
    """Return the scripts that a log at `version` lacks, each with the version that it produces."""
    if version > len(migrations):
        raise StorageError(f"{log_name} has format version {version}, newer than this release reads: upgrade kvcompact")
    return list(enumerate(migrations[version:], version + 1))
