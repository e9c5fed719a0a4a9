"""The store's format. Its version is the number of migrations applied. A released migration is never changed.

Some names in the tables differ from those in the code:

    node        a message's ID                      preamble    a request's system messages, or their hash
    depth       a message's index                   habit       `ClientStyle`
    reach       `Message.depends_on`                cp_handles  `ResponseRef`
    owed_*      summariser spend that the next      cp_lessons  learned limits
                request will be charged for
"""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from context_proxy.errors import UsageError
from context_proxy.telemetry import logs

REPORT_SECONDS = 10.0
_OWNED = "conversation BIGINT NOT NULL REFERENCES cp_conversations ON DELETE CASCADE"
_TOTALS = """requests BIGINT NOT NULL, estimated BIGINT NOT NULL, priced BIGINT NOT NULL, costed BIGINT NOT NULL,
    original BIGINT NOT NULL, forwarded BIGINT NOT NULL, cached BIGINT NOT NULL, output BIGINT NOT NULL,
    summariser_input BIGINT NOT NULL, summariser_output BIGINT NOT NULL, cost $FLOAT NOT NULL, saved $FLOAT NOT NULL"""

MIGRATIONS = [
    f"""
    CREATE TABLE cp_conversations (
        uid $SERIAL, tenant TEXT NOT NULL, name TEXT NOT NULL, created $FLOAT NOT NULL, updated $FLOAT NOT NULL,
        messages INTEGER NOT NULL DEFAULT 0, requests INTEGER NOT NULL DEFAULT 0, summaries INTEGER NOT NULL DEFAULT 0,
        protocol TEXT NOT NULL DEFAULT '', head $BYTES, preamble $BYTES, habit INTEGER NOT NULL DEFAULT 0,
        title TEXT NOT NULL DEFAULT '', route TEXT NOT NULL DEFAULT '', length INTEGER NOT NULL DEFAULT 0,
        compressions INTEGER NOT NULL DEFAULT 0,
        original BIGINT NOT NULL DEFAULT 0, forwarded BIGINT NOT NULL DEFAULT 0,
        summariser_input BIGINT NOT NULL DEFAULT 0, summariser_output BIGINT NOT NULL DEFAULT 0,
        saved $FLOAT NOT NULL DEFAULT 0, priced INTEGER NOT NULL DEFAULT 0,
        owed_input BIGINT NOT NULL DEFAULT 0, owed_output BIGINT NOT NULL DEFAULT 0,
        owed_cost $FLOAT NOT NULL DEFAULT 0, UNIQUE (tenant, name));
    CREATE INDEX cp_conversations_by_time ON cp_conversations (updated);
    CREATE INDEX cp_conversations_by_tenant ON cp_conversations (tenant, updated);
    CREATE TABLE cp_messages (
        {_OWNED}, seq INTEGER NOT NULL, id $BYTES NOT NULL, parent $BYTES NOT NULL, depth INTEGER NOT NULL,
        role SMALLINT NOT NULL, tokens INTEGER NOT NULL, estimated INTEGER NOT NULL, reach INTEGER NOT NULL,
        payload $BYTES NOT NULL, PRIMARY KEY (conversation, seq));
    CREATE TABLE cp_preambles ({_OWNED}, id $BYTES NOT NULL, payload $BYTES NOT NULL, PRIMARY KEY (conversation, id));
    CREATE TABLE cp_summaries (
        {_OWNED}, seq INTEGER NOT NULL, span_start INTEGER NOT NULL, span_end INTEGER NOT NULL, node $BYTES NOT NULL,
        depth INTEGER NOT NULL, tokens INTEGER NOT NULL, text $BYTES NOT NULL, PRIMARY KEY (conversation, seq));
    CREATE TABLE cp_requests (
        {_OWNED}, seq INTEGER NOT NULL, id TEXT NOT NULL, time $FLOAT NOT NULL, route TEXT NOT NULL,
        protocol TEXT NOT NULL, action TEXT NOT NULL, compression SMALLINT NOT NULL, node $BYTES NOT NULL,
        length INTEGER NOT NULL, reply $BYTES NOT NULL, preamble $BYTES NOT NULL, budget BIGINT,
        original BIGINT NOT NULL, forwarded BIGINT NOT NULL, cached BIGINT NOT NULL, saved $FLOAT,
        checkpoint $BYTES NOT NULL, summariser_input BIGINT NOT NULL, summariser_output BIGINT NOT NULL,
        PRIMARY KEY (conversation, seq));
    CREATE TABLE cp_anchors ({_OWNED}, node $BYTES NOT NULL, PRIMARY KEY (conversation, node));
    CREATE INDEX cp_anchors_by_node ON cp_anchors (node);
    CREATE TABLE cp_handles (
        {_OWNED}, id TEXT NOT NULL, node $BYTES NOT NULL, preamble $BYTES NOT NULL, body $BYTES,
        PRIMARY KEY (conversation, id));
    CREATE INDEX cp_handles_by_id ON cp_handles (id);
    CREATE TABLE cp_vectors (
        {_OWNED}, model TEXT NOT NULL, node $BYTES NOT NULL, start INTEGER NOT NULL, data $BYTES NOT NULL,
        PRIMARY KEY (conversation, model, node, start));
    CREATE TABLE cp_leases (name TEXT PRIMARY KEY, holder TEXT NOT NULL, expires $FLOAT NOT NULL);
    CREATE TABLE cp_lessons (
        subject TEXT NOT NULL, name TEXT NOT NULL, value BIGINT NOT NULL, expires $FLOAT NOT NULL,
        PRIMARY KEY (subject, name))
    """,
    # From version 2 on, checkpoints name their layout's version, which earlier releases cannot read. Version 1 also
    # anchored the ends of summaries, and chosen IDs that start with auto-. Either could join two people's chats.
    f"""
    CREATE INDEX cp_conversations_empty ON cp_conversations (updated) WHERE messages = 0;
    ALTER TABLE cp_messages ADD COLUMN run $BYTES;
    ALTER TABLE cp_summaries ADD COLUMN content_key $BYTES;
    ALTER TABLE cp_requests ADD COLUMN exchange $BYTES;
    ALTER TABLE cp_conversations ADD COLUMN noted_spans INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE cp_notes (
        {_OWNED}, seq INTEGER NOT NULL, span_start INTEGER NOT NULL, span_end INTEGER NOT NULL, node $BYTES NOT NULL,
        digests $BYTES NOT NULL, notes $BYTES NOT NULL, failed_on TEXT NOT NULL, PRIMARY KEY (conversation, seq));
    ALTER TABLE cp_conversations ADD COLUMN metadata $BYTES;
    CREATE TABLE cp_items (
        {_OWNED}, seq INTEGER NOT NULL, id TEXT NOT NULL, depth INTEGER,
        PRIMARY KEY (conversation, seq), UNIQUE (conversation, id));
    ALTER TABLE cp_conversations ADD COLUMN end_user TEXT;
    ALTER TABLE cp_conversations ADD COLUMN shared SMALLINT NOT NULL DEFAULT 0;
    CREATE INDEX cp_conversations_by_user ON cp_conversations
        (tenant, end_user, updated, uid, shared, length, messages, requests, noted_spans) WHERE end_user IS NOT NULL;
    CREATE TABLE cp_writers ({_OWNED}, end_user TEXT NOT NULL, as_sent $BYTES, PRIMARY KEY (conversation, end_user));
    CREATE INDEX cp_writers_by_user ON cp_writers (end_user);
    CREATE TABLE cp_erasures (subject BIGINT PRIMARY KEY, erased $FLOAT NOT NULL);
    CREATE TABLE cp_deletions (total BIGINT NOT NULL);
    INSERT INTO cp_deletions VALUES (0);
    ALTER TABLE cp_conversations ADD COLUMN by_content SMALLINT NOT NULL DEFAULT 0;
    UPDATE cp_conversations SET by_content = 1
        WHERE length(name) = 25 AND substr(name, 1, 5) = 'auto-' AND ltrim(substr(name, 6), '0123456789abcdef') = '';
    ALTER TABLE cp_conversations ADD COLUMN imported $FLOAT NOT NULL DEFAULT 0;
    CREATE TABLE cp_message_times (
        {_OWNED}, node $BYTES NOT NULL, time $FLOAT NOT NULL, PRIMARY KEY (conversation, node));
    ALTER TABLE cp_handles ADD COLUMN echoes $BYTES;
    ALTER TABLE cp_requests ADD COLUMN bill $BYTES;
    ALTER TABLE cp_conversations ADD COLUMN cost $FLOAT NOT NULL DEFAULT 0;
    ALTER TABLE cp_conversations ADD COLUMN estimated INTEGER NOT NULL DEFAULT 0;
    UPDATE cp_conversations SET estimated = requests;
    CREATE TABLE cp_usage (
        id TEXT PRIMARY KEY, day INTEGER NOT NULL, tenant TEXT NOT NULL, route TEXT NOT NULL, {_TOTALS});
    CREATE INDEX cp_usage_by_tenant ON cp_usage (tenant, day, route);
    INSERT INTO cp_usage
        SELECT min(r.id), CAST(r.time AS BIGINT) / 86400, c.tenant, r.route, count(*), count(*), count(r.saved), 0,
            sum(r.original), sum(r.forwarded), sum(r.cached), 0, sum(r.summariser_input), sum(r.summariser_output),
            0, COALESCE(sum(r.saved), 0)
        FROM cp_requests r JOIN cp_conversations c ON c.uid = r.conversation GROUP BY 2, 3, 4;
    CREATE TABLE cp_user_usage (
        {_OWNED}, day INTEGER NOT NULL, tenant TEXT NOT NULL, end_user TEXT NOT NULL, {_TOTALS},
        PRIMARY KEY (conversation, day, end_user));
    CREATE INDEX cp_user_usage_by_tenant ON cp_user_usage (tenant, end_user);
    DELETE FROM cp_anchors WHERE EXISTS (
        SELECT 1 FROM cp_summaries s WHERE s.conversation = cp_anchors.conversation AND s.node = cp_anchors.node);
    DELETE FROM cp_anchors WHERE conversation IN (SELECT uid FROM cp_conversations WHERE by_content = 0)
    """,
    # A name is now unique within a scope, and SQLite changes a constraint only by making the table again. Every relayed
    # reply is now an anchor. These are no user's, since SQL cannot hash: engine/identity.py tries them for everyone.
    f"""
    ALTER TABLE cp_conversations ADD COLUMN scope TEXT NOT NULL DEFAULT '';
    ALTER TABLE cp_conversations ADD COLUMN removals INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE cp_conversations ADD COLUMN head_route TEXT;
    DROP INDEX cp_conversations_by_user;
    $POSTGRES ALTER TABLE cp_conversations DROP CONSTRAINT cp_conversations_tenant_name_key;
    UPDATE cp_conversations SET head_route = COALESCE(
        (SELECT r.route FROM cp_requests r WHERE conversation = uid AND reply = head ORDER BY seq DESC LIMIT 1), route)
        WHERE requests > 0 OR metadata IS NULL;
    $POSTGRES ALTER TABLE cp_conversations ADD UNIQUE (tenant, name, scope);
    $SQLITE CREATE TABLE cp_scoped (
        uid $SERIAL, tenant TEXT NOT NULL, name TEXT NOT NULL, created $FLOAT NOT NULL, updated $FLOAT NOT NULL,
        messages INTEGER NOT NULL DEFAULT 0, requests INTEGER NOT NULL DEFAULT 0, summaries INTEGER NOT NULL DEFAULT 0,
        protocol TEXT NOT NULL DEFAULT '', head $BYTES, preamble $BYTES, habit INTEGER NOT NULL DEFAULT 0,
        title TEXT NOT NULL DEFAULT '', route TEXT NOT NULL DEFAULT '', length INTEGER NOT NULL DEFAULT 0,
        compressions INTEGER NOT NULL DEFAULT 0,
        original BIGINT NOT NULL DEFAULT 0, forwarded BIGINT NOT NULL DEFAULT 0,
        summariser_input BIGINT NOT NULL DEFAULT 0, summariser_output BIGINT NOT NULL DEFAULT 0,
        saved $FLOAT NOT NULL DEFAULT 0, priced INTEGER NOT NULL DEFAULT 0,
        owed_input BIGINT NOT NULL DEFAULT 0, owed_output BIGINT NOT NULL DEFAULT 0,
        owed_cost $FLOAT NOT NULL DEFAULT 0, noted_spans INTEGER NOT NULL DEFAULT 0, metadata $BYTES, end_user TEXT,
        shared SMALLINT NOT NULL DEFAULT 0, by_content SMALLINT NOT NULL DEFAULT 0, imported $FLOAT NOT NULL DEFAULT 0,
        cost $FLOAT NOT NULL DEFAULT 0, estimated INTEGER NOT NULL DEFAULT 0,
        scope TEXT NOT NULL DEFAULT '', removals INTEGER NOT NULL DEFAULT 0, head_route TEXT,
        UNIQUE (tenant, name, scope));
    $SQLITE INSERT INTO sqlite_sequence SELECT 'cp_scoped', seq FROM sqlite_sequence WHERE name = 'cp_conversations';
    $SQLITE INSERT INTO cp_scoped SELECT * FROM cp_conversations;
    $SQLITE DROP TABLE cp_conversations;
    $SQLITE ALTER TABLE cp_scoped RENAME TO cp_conversations;
    $SQLITE CREATE INDEX cp_conversations_by_time ON cp_conversations (updated);
    $SQLITE CREATE INDEX cp_conversations_by_tenant ON cp_conversations (tenant, updated);
    $SQLITE CREATE INDEX cp_conversations_empty ON cp_conversations (updated) WHERE messages = 0;
    CREATE INDEX cp_conversations_by_user ON cp_conversations
        (tenant, end_user, updated, uid, shared, length, messages, requests, noted_spans, head_route)
        WHERE end_user IS NOT NULL;
    INSERT INTO cp_anchors (conversation, node)
        SELECT conversation, reply FROM cp_requests JOIN cp_conversations ON uid = conversation WHERE by_content = 1
        ON CONFLICT DO NOTHING;
    ALTER TABLE cp_handles ADD COLUMN removals INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE cp_handles ADD COLUMN added INTEGER;
    CREATE TABLE cp_removals (
        {_OWNED}, seq INTEGER NOT NULL, span_start INTEGER NOT NULL, span_end INTEGER NOT NULL, node $BYTES NOT NULL,
        takes_results SMALLINT NOT NULL, PRIMARY KEY (conversation, seq));
    CREATE TABLE cp_identity (id TEXT NOT NULL);
    CREATE TABLE cp_copies (
        source TEXT NOT NULL, source_uid BIGINT NOT NULL, uid BIGINT NOT NULL, updated $FLOAT NOT NULL,
        deletions BIGINT NOT NULL, PRIMARY KEY (source, source_uid));
    ALTER TABLE cp_conversations ADD COLUMN space TEXT NOT NULL DEFAULT '';
    CREATE TABLE cp_withdrawals (
        {_OWNED}, tenant TEXT NOT NULL, end_user TEXT NOT NULL, text_hash $BYTES NOT NULL, start INTEGER NOT NULL,
        PRIMARY KEY (conversation, text_hash, start));
    CREATE INDEX cp_withdrawals_by_user ON cp_withdrawals (tenant, end_user);
    ALTER TABLE cp_usage ADD COLUMN arm TEXT NOT NULL DEFAULT 'compressed';
    ALTER TABLE cp_usage ADD COLUMN would_save $FLOAT NOT NULL DEFAULT 0;
    ALTER TABLE cp_user_usage ADD COLUMN would_save $FLOAT NOT NULL DEFAULT 0
    """,
]
OWNED_TABLES = (
    "cp_messages",
    "cp_preambles",
    "cp_summaries",
    "cp_requests",
    "cp_anchors",
    "cp_handles",
    "cp_vectors",
    "cp_notes",
    "cp_items",
    "cp_message_times",
    "cp_writers",
    "cp_user_usage",
    "cp_removals",
    "cp_withdrawals",
)


def statements(version: int, *, but: str) -> list[str]:
    """What brings a store of this version up to date. Those marked `but` are for the other database."""
    if version > len(MIGRATIONS):
        problem = f"The store has format version {version}, and this release reads up to {len(MIGRATIONS)}."
        raise UsageError(f"{problem} Upgrade context-proxy.")
    return [statement for steps in MIGRATIONS[version:] for statement in steps.split(";") if but not in statement]


class Progress:
    """Logs how the upgrade of a store goes. A store that is new, or up to date, gets no line."""

    def __init__(self) -> None:
        self._doing = "waiting for another process that has locked it"
        self._version = 0
        self._started = time.monotonic()

    @contextmanager
    def reported(self) -> Iterator[None]:
        """From a thread, since one statement may take minutes, and SQLite's block their caller."""
        ended = threading.Event()

        def report() -> None:
            while not ended.wait(REPORT_SECONDS):
                seconds = time.monotonic() - self._started
                logs.logger.info("Upgrading the store, for %.0f s so far: %s.", seconds, self._doing)

        threading.Thread(target=report, name="migration", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def steps(self, version: int, *, but: str) -> Iterable[str]:
        """The statements that are due. Call it with the lock held."""
        due, self._version = statements(version, but=but), version
        if version and due:
            plan = f"from format {version} to {len(MIGRATIONS)}, in {len(due)} steps"
            logs.logger.info("Upgrading the store %s. If that is interrupted, the store stays as it was.", plan)
        for number, statement in enumerate(due, 1):
            self._doing = f"step {number} of {len(due)}"
            yield statement
        self._doing = "committing"

    def committed(self, conversations: int) -> None:
        if 0 < self._version < len(MIGRATIONS):
            what = f"format {self._version} to {len(MIGRATIONS)}"
            logs.audit("migration", what, by="the proxy", conversations=conversations)


def in_dialect(sql: str, words: Mapping[str, str]) -> str:
    for word, spelling in words.items():
        sql = sql.replace(word, spelling)
    return sql
