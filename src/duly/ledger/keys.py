"""Every key of the ledger, and what it holds. records.py describes the records in them.

Times are milliseconds since the epoch. An entry names a step: "ADDRESS RUN". A plug-in lists its own
keys where it uses them. The schedule's entries and the schedulers' lock are RedBeat's keys.

Runs
    duly:run:ID            hash   everything about one run but its log:
        run                         its RunRecord
        input                       its arguments, as a value (see values.py)
        step:ADDRESS                a StepRecord
        attempt:ADDRESS:N           an AttemptRecord
        frame:ID/                   a FrameRecord
        call:ADDRESS:G:N            a function flow's Nth CallRecord; G is its input_generation
        result:ADDRESS:G:N          the Nth ResultRecord that came to it
        value:NAME                  a value too large to pass through a script
        page:NAME:N                 some items of an `each`
        part:ADDRESS:N              the output of one branch or item
        ended:ADDRESS:N             the generation in which a branch or item failed or was skipped
        arrived:ADDRESS:N           the one in which it announced its output
        message:ADDRESS             a MessageRecord, for a step that has yet to be entered
        update:N, update:progress   what its steps have told those who stream it (see updates.py)
        task_state                  what a task has last given to `update_state`
        failure:N                   the stack of failed members of groups that have error handlers
        cleanup:N                   the stack of undo steps and error handlers
        checkpoint:ADDRESS:G:KEY    a value from checkpoint(); G is the step's input_generation
        heard:EVENT                 the frame that has consumed an event
        task                        in a durable app, its Celery message
        followers                   the templates of the runs that come `after` it
        charge:TOKEN                what one call has reserved, or has cost
        staged, staged:read         state to save if it succeeds, and what it had read of that
    duly:log:ID            list   its log lines, each [time, address, attempt, level, text]
    duly:parked:ID         set    the entries of its steps that are parked or granted
    duly:graph:HASH        hash   text: a graph. NUMBER: a NodeRecord. users: how many use it
    duly:created           zset   the runs that are open or not yet saved, by creation (in microseconds)
    duly:runs:NAME         zset   all that Redis holds of one flow or job, likewise
    duly:ranges:NAME       zset   those of them that stand for a range of slots, by the first
    duly:open              zset   the runs that have not ended
    duly:unsaved           zset   ended runs that history lacks or that have changed, by since when
    duly:saved             zset   the runs that are not in duly:created, by their end
    duly:erase:HOST        hash   the files of erased runs that a host has yet to delete (expires)
    duly:cancelling        set    cancelled runs that still have steps running, and running losers of races
    duly:id:ID             string for an archived run whose caller chose its id, a digest (expires)
    duly:slots:NAME:N      bitmap which of the Nth 8,192 seconds are slots of archived runs (expires)
    duly:streamed:NAME     string there if a run of that flow or job has lately been streamed (expires)
    duly:skips:NAME        zset   running totals of runs that found no work, by the quarter hour
    duly:state:NAME        hash   what a flow or job keeps between runs
    duly:effect:KEY        string an effect's intent, or its result (which expires)

Durable apps
    duly:chord:ID          hash   header, size, added, count; part:INDEX:ID, a part's result; last, the
                                  part that has completed it; open:INDEX:ID, a part that is not committed,
                                  and open, how many; body, which waits for those. Once its body is
                                  recorded, only `joined` (expires)
    duly:revoked:ID        string a task that must not run; with "stamp NAME=VALUE", all that have that
                                  (expires)
    duly:same:ID           set    the open runs of further messages with this task id
    duly:placeholders:QUEUE list  placeholders for ready steps, where this database is not the broker's

Workers
    duly:ready:QUEUE|STEP  zset   a ready queue: entries, by priority and then by place. Its name starts
                                  with @HOST/ if it is one host's, and `alone|` if not the event loop's
    duly:ready             zset   the ready queues that are not empty, by priority and then by turn
    duly:places:QUEUE|STEP hash   "PRIORITY NAME [FAIR]" -> the place of that flow's, job's or tenant's
                                  latest entry there. The wait list of a limit has one too, under its own key
    duly:wakeup:QUEUE|STEP zset   one member while that queue is not empty; executors block on it
    QUEUE                  list   Celery's own, which gets a placeholder for each ready step of the queue
    duly:placeholders      hash   a queue -> how many placeholders it was given, and how many were lost
    duly:unserved          hash   a host's ready queue -> since when no executor has served it
    duly:leases            zset   executors, by their last heartbeat
    duly:executor:ID       hash   about, epoch, lease (its length)
    duly:serves:ID         zset   the ready queues that an executor may claim from
    duly:claims:ID         set    the entries that it has claimed

Waiting
    duly:timers            zset   entries, by when they are due
    duly:semaphore:NAME    zset   the holders of its permits, by when each permit is released
    duly:waitlist:NAME     zset   the entries that wait for one
    duly:snoozed           zset   the snoozed entries that `wake_snoozed` may wake early
    duly:limits            hash   a step or flow -> its concurrency and rate, as workers have them now
    duly:event:NAME        string the latest event of a name (expires)
    duly:early:NAME        list   events that no step has consumed yet (expires)
    duly:sending:NAME      list   events that have yet to reach all who waited for them
    duly:listeners:NAME    zset   the entries that wait for an event
    duly:inbox             zset   the entries that wait for a person, and "notice KEY" for each notice
    duly:notices           hash   KEY -> a Notice
    duly:notice:KEY        zset   the runs that a notice stands for, if it may be several

Schedules
    duly:jobs              hash   the published jobs: name -> the jobs and files it is made from
    duly:paused            set    the jobs that `duly pause` has paused
    duly:resumed           hash   job -> when it was last resumed, in seconds
    duly:stagger           hash   "JOB CLOCK" -> its automatic offset, in seconds
    duly:renames           list   every rename of a job: [old, new, time]
    duly:renamed           hash   a former name that no job has now -> the current one
    duly:formerly          hash   job -> its former names, each with when it lost it

The rest
    duly:feed:NAME         stream FeedEvents that their reader has yet to deal with
    duly:feed:NAME:turn    string the one process that is reading it (expires)
    duly:audit             stream who changed what; duly:audit:starts has the starts and events, and
                                  duly:audit:erased the changes to forgotten runs, in no order
    duly:receipt:TOKEN     string the reply to a request that may be sent again (expires)
    duly:meta              hash   format; migrating, restoring (while those last); sequence (a counter);
                                  heartbeat (the last of any worker); workspace (whose ledger it is);
                                  broker_apart (if this database is not the app's broker);
                                  scheduler (the host that last published jobs); beat_prefix (of
                                  RedBeat's keys); history, history_place (its database's id, and where
                                  that is); saved (when a run last was); trimmed (no run that was created
                                  since has left Redis, in microseconds);
                                  repaired, repairing (repair.lua's progress);
                                  renames (how many have had their history moved); fault (in the files);
                                  scheduled (when an entry was last moved; see include/clock.lua)

A run's end is announced on the channel that `done` names, and its updates on that of `updated`.
"""

FORMAT = 2

META = "duly:meta"
GRAPH = "duly:graph:"
TASK_STATE = "task_state"  # a field of a run
RUN = "duly:run:"
LOG = "duly:log:"
ID = "duly:id:"
STREAMED = "duly:streamed:"
PARKED = "duly:parked:"
RUNS = "duly:created"
RUNS_OF = "duly:runs:"
RANGES = "duly:ranges:"
OPEN = "duly:open"
UNSAVED, SAVED = "duly:unsaved", "duly:saved"
ERASE = "duly:erase:"
READY = "duly:ready:"
READY_QUEUES = "duly:ready"
WAKEUP = "duly:wakeup:"
TIMERS = "duly:timers"
WAIT_LIST = "duly:waitlist:"
INBOX = "duly:inbox"
LEASES = "duly:leases"
EXECUTOR = "duly:executor:"
SERVES = "duly:serves:"
CLAIMS = "duly:claims:"
STATE = "duly:state:"
JOBS = "duly:jobs"
PAUSED = "duly:paused"
RESUMED = "duly:resumed"
STAGGER = "duly:stagger"
RENAMES, RENAMED, FORMERLY = "duly:renames", "duly:renamed", "duly:formerly"
FEED = "duly:feed:"
AUDIT, AUDIT_STARTS, AUDIT_ERASED = "duly:audit", "duly:audit:starts", "duly:audit:erased"
NOTICES = "duly:notices"
NOTICE_RUNS = "duly:notice:"
SPEND, COSTS = "duly:spend:", "duly:costs:"  # budgets' accounts, which a rename moves
SKIPS = "duly:skips:"
# A plug-in's keys with these prefixes are treated specially by a restore.
TOKEN = "duly:token:"  # credentials for the outside world: those in the ledger stay
TICKET, SESSION = "duly:ticket:", "duly:session:"  # sign-ins: those in the backup are left out
CHORD, REVOKED = "duly:chord:", "duly:revoked:"
EFFECT = "duly:effect:"
PROBE = "duly:receipt:restore"
REPLICATED = "duly:replicated"  # a channel with no subscribers; see connection.py

HOLD = "restored"  # the notice that holds schedules and effects after a restore
KEEP_MS = 30 * 86_400_000  # how long the keys of events and effects last


def done(run: str, db: int) -> str:
    """Name the channel for a run's end. A server's channels are shared by all of its databases."""
    return f"duly:done/{db}:{run}" if db else f"duly:done:{run}"


def updated(run: str, db: int) -> str:
    return f"duly:updates/{db}:{run}" if db else f"duly:updates:{run}"


def split_ready_queue(name: str) -> tuple[str, str]:
    """Return a ready queue's step and queue."""
    queue, _, step = name.removeprefix("alone|").partition("|")
    return step, queue.partition("/")[2] if queue.startswith("@") else queue


def ready_queue(queue: str, step: str, *, alone: bool = False, host: str = "") -> str:
    """Name a ready queue. An async step that must not share an event loop waits in one of its own."""
    return f"{'alone|' * alone}{host and f'@{host}/'}{queue}|{step}"
