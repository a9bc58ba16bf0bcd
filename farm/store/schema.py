"""The tables of `state.db`, and the migrations from the formats of earlier releases."""

FORMAT_VERSION = 2

# What is known of an attempt. A stream is its bytes, or the text "OFFSET SIZE" of its place in the
# `output` file. `fingerprint` covers the task's fields and files; alike failures share a `cause`.
ATTEMPT = (
    "task, state, loan, fingerprint, worker, attempts, exit_code, started, seconds, cpu_seconds, "
    "staging_seconds, max_rss_bytes, reason, cause, value, stdout, stderr, files"
)

_NEW_IN_2 = """
CREATE INDEX lines_of_stages ON lines (stage) WHERE stage IS NOT NULL;
-- Files that are not in their line's row: of each member, where they vary within an array; and of
-- tasks with `after`, once looked up, under the line's first task if they do not vary. `watched` is
-- what the fingerprint covers, where that is not `staged`; `refusal` says why the lookup failed.
CREATE TABLE task_files (task INTEGER PRIMARY KEY, staged, watched, refusal);
-- The tasks from `task` up to `stop`, of one line, ended with no attempt as their result.
CREATE TABLE closed (task INTEGER PRIMARY KEY, stop, state, reason, cause);
CREATE TABLE loans (task, loan, worker, fingerprint, PRIMARY KEY (task, loan)) WITHOUT ROWID;
"""

SCHEMA = f"""
CREATE TABLE meta (key PRIMARY KEY, value) WITHOUT ROWID;
-- Every line that the run has seen. Those of the latest start have a position from the meta key
-- "first" up to "end"; any beyond belong to a batch that was never accepted. `key` finds a line
-- again, `content` tells if its fields have changed, `staged` lists its files, and `kind` is its
-- kind's number in this start.
CREATE TABLE lines (
    line INTEGER PRIMARY KEY, id UNIQUE, position, key, content, count, stage, spec, staged, origin,
    added, kind);
CREATE INDEX lines_in_order ON lines (position);
CREATE TABLE columns (name UNIQUE);
CREATE TABLE results ({ATTEMPT.replace("task", "task INTEGER PRIMARY KEY")});
CREATE INDEX results_by_cause ON results (cause) WHERE cause IS NOT NULL;
CREATE TABLE history ({ATTEMPT});  -- other attempts; `state` says what came of each
CREATE INDEX history_by_task ON history (task);
CREATE TABLE brought (path PRIMARY KEY, task, loan, signature) WITHOUT ROWID;
CREATE INDEX brought_by_task ON brought (task);
-- For each stage or array that something comes after: a sum over its members, and the last loan
-- before that sum changed. Results of that loan or earlier were made from other members.
CREATE TABLE memberships (name PRIMARY KEY, members, changed) WITHOUT ROWID;
CREATE TABLE stages (
    stage INTEGER PRIMARY KEY, name, total, reused, succeeded, failed, skipped, cancelled);
CREATE TABLE workers (
    worker INTEGER PRIMARY KEY, name UNIQUE, host, pilot, local, slots, submitted, joined, left_at,
    why, pilot_group, planned);
CREATE TABLE bundles (loan INTEGER PRIMARY KEY, worker, sent, tasks);
CREATE TABLE hashes (path PRIMARY KEY, signature, digest) WITHOUT ROWID;
CREATE INDEX hashes_by_digest ON hashes (digest);
CREATE TABLE listings (digest UNIQUE, entries);
{_NEW_IN_2}
PRAGMA user_version = {FORMAT_VERSION};
"""

# By the format that each starts from.
MIGRATIONS = {
    # The workers of that release speak another protocol, so its loans are void.
    1: f"""
DROP TABLE loans;
DROP TABLE member_files;
DROP INDEX IF EXISTS lines_by_stage;
{_NEW_IN_2}
INSERT INTO closed SELECT task, task + 1, state, reason, cause FROM results WHERE loan IS NULL;
DELETE FROM results WHERE loan IS NULL;
ALTER TABLE results RENAME COLUMN print TO fingerprint;
ALTER TABLE history RENAME COLUMN print TO fingerprint;
ALTER TABLE lines ADD COLUMN kind;
ALTER TABLE workers ADD COLUMN pilot_group;
ALTER TABLE workers ADD COLUMN planned;
UPDATE workers SET planned = why IN ('dismissed', 'the run ended');
INSERT INTO meta SELECT 'end', '' || (coalesce(max(position), 0) + 1) FROM lines;
INSERT INTO meta SELECT 'next_line', '' || (coalesce(max(line), 0) + 1) FROM lines;
""",
}
