-- docs/history.md describes the columns that people query. The others are duly's own.
--
-- $bytewise is the collation that orders ids as Redis does. SQLite keeps times as text, in UTC.

CREATE TABLE runs (
    id text COLLATE $bytewise NOT NULL PRIMARY KEY,
    name text NOT NULL,
    state text NOT NULL,
    created_at timestamptz NOT NULL,
    started_at timestamptz,
    ended_at timestamptz NOT NULL,
    slot timestamptz,
    last_slot timestamptz,
    parent_id text COLLATE $bytewise,
    error text,
    reason text,
    cost_usd double precision,
    tokens bigint NOT NULL,
    error_lower text, -- what is searched: each database has its own idea of case, and is slow at it
    graph text, -- its hash
    digest text, -- of its name and input, if its caller chose its id
    record text NOT NULL, -- its RunRecord, as Redis held it
    input text NOT NULL,
    data text NOT NULL -- the rest of its hash, and its log, which go on in run_parts if they are large
);
CREATE INDEX runs_by_time ON runs (created_at, id);
CREATE INDEX runs_by_name ON runs (name, created_at, id);
CREATE INDEX runs_by_name_and_state ON runs (name, state, created_at, id);
CREATE INDEX runs_by_state ON runs (state, created_at, id);
CREATE INDEX runs_by_end ON runs (state, ended_at) WHERE state != 'succeeded';
CREATE INDEX runs_with_errors ON runs (created_at, id, name, state, error_lower)
    WHERE error_lower IS NOT NULL;
CREATE INDEX runs_by_parent ON runs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_by_graph ON runs (graph);
CREATE INDEX runs_of_ranges ON runs (name, slot) WHERE last_slot IS NOT NULL;

CREATE TABLE steps (
    run_id text COLLATE $bytewise NOT NULL,
    address text NOT NULL,
    name text NOT NULL,
    kind text NOT NULL,
    state text,
    attempts integer NOT NULL,
    queued_at timestamptz,
    started_at timestamptz,
    ended_at timestamptz,
    worker text,
    error text
);
CREATE INDEX steps_by_run ON steps (run_id);

CREATE TABLE model_calls (
    run_id text COLLATE $bytewise NOT NULL,
    address text NOT NULL,
    attempt integer NOT NULL,
    called_at timestamptz NOT NULL,
    model text NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost_usd double precision,
    details text NOT NULL
);
CREATE INDEX model_calls_by_run ON model_calls (run_id);
CREATE INDEX model_calls_by_time ON model_calls (called_at);

CREATE TABLE tags (
    run_id text COLLATE $bytewise NOT NULL,
    name text NOT NULL,
    value text NOT NULL,
    created_at timestamptz NOT NULL, -- its run's, so that a tag's runs are found in order
    PRIMARY KEY (run_id, name)
);
CREATE INDEX tags_by_value ON tags (name, value, created_at, run_id);

CREATE TABLE run_parts (
    run_id text COLLATE $bytewise NOT NULL,
    number integer NOT NULL,
    data text NOT NULL,
    PRIMARY KEY (run_id, number)
);

-- A graph holds its signatures' arguments, so it must not outlast its runs. A run's own is stored once,
-- with an empty run_id, until no run has it. A canvas that a step returned is stored for its run.
CREATE TABLE graphs (
    run_id text COLLATE $bytewise NOT NULL,
    hash text NOT NULL,
    uses integer NOT NULL,
    data text NOT NULL,
    PRIMARY KEY (run_id, hash)
);
CREATE INDEX graphs_by_hash ON graphs (hash);
