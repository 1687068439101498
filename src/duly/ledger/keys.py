"""Every key of the ledger, and what it holds. Times are milliseconds since the epoch.

    duly:meta               hash   format, ticket (a counter), heartbeat (the last of any worker),
                                   metrics, sentry, traces (until when each is watched),
                                   beat_prefix (of RedBeat's keys), awake (until when),
                                   restoring (while that lasts), archive (its host and folder),
                                   tended (when its scheduler last looked), workspace (whose it
                                   is), scheduler (the host that last published jobs),
                                   repaired, repairing (when, and how far, repair.lua has looked)
    duly:graph:HASH         hash   text: the graph. NUMBER: what the scripts need of each node.
                                   users: its runs and published jobs (expires once it has none)
    duly:run:ID             hash   everything about one run but its log:
        run                          its record, as JSON
        input                        its arguments, as a value (see values.py)
        step:ADDRESS                 a step's record, as JSON
        attempt:ADDRESS:N            an earlier attempt
        value:NAME                   a value too large to pass through a script
        page:NAME:N                  the items of an `each`
        part:ADDRESS:N               the output of one branch or item
        ended:ADDRESS:N              the generation in which an item failed or was skipped
        frame:ID/                    a canvas that a step returned: its graph and its caller
        cleanup:N                    the stack of undo steps and error handlers
        checkpoint:ADDRESS:ERA:KEY   a value from checkpoint()
        heard:EVENT                  the frame that took an event
        followers                    the runs of the jobs that come `after` it
        charge:TOKEN                 what one call has reserved, or has cost
        staged                       state to save if the run succeeds
        staged:read                  what those keys held when the run read them
    duly:log:ID             list   a run's log lines, each [time, address, attempt, level, text]
    duly:id:ID              string for an archived run whose caller chose its id: a digest of its
                                   input, and its name (expires)
    duly:slots:NAME:N       bitmap which of the Nth 8,192 seconds are slots that ran, and have been
                                   archived (expires)
    duly:parked:ID          set    a run's steps that wait, or hold gates unclaimed, as entries
                                   ("ADDRESS ID")
    duly:runs               zset   all runs, by creation (in microseconds)
    duly:runs:NAME          zset   the runs of one flow or job, likewise
    duly:ranges:NAME        zset   those of them that stand for a range of slots, by the first
    duly:open               zset   the runs that have not ended
    duly:ended:STATE        zset   the runs that ended other than by succeeding
    duly:lane:QUEUE|STEP    zset   ready entries, by priority and then by age
    duly:lane:@HOST/...     zset   likewise, for steps that stay on the host of their run
    duly:lost               hash   such a lane -> since when no executor has served it
    duly:output:DIGEST:NAME string the run of a job that gave an output first (expires)
    duly:lanes              zset   the lanes that are not empty, by their first entry
    duly:wakeup:QUEUE|STEP    zset   one member while its lane is not empty; executors block on it
    duly:timers             zset   entries, by when they are due
    duly:inbox              zset   entries that wait for a person
    duly:gate:NAME          zset   the holders of a gate's places, by when each place frees itself
    duly:line:NAME          zset   the entries that wait at a gate
    duly:limits             hash   a step or flow -> its concurrency and rate, as workers have them now
    duly:leases             zset   executors, by their last renewal
    duly:executor:ID        hash   about, epoch, lease (its length)
    duly:knows:ID           zset   the lanes that an executor may claim from
    duly:held:ID            set    the entries that it has claimed
    duly:cancelling         set    cancelled runs that still have steps running
    duly:event:NAME         string the latest event of a name (expires)
    duly:early:NAME         list   events that no step has taken yet (expires)
    duly:sending:NAME       list   events that have yet to reach all who waited for them
    duly:calls:held         zset   the entries that wait for a provider
    duly:listeners:NAME     zset   the entries that wait for an event
    duly:hooks              hash   each hook that has had events -> "live" or "shadow", if a
                                   cutover has overruled its file
    duly:arrival:HOOK ID    hash   record: an event of a hook, by any path. payload, unless that is
                                   large and a run holds it (expires)
    duly:staged:TOKEN       hash   a large payload on its way into a run (expires)
    duly:arrivals:HOOK      zset   their ids, by when they came (in microseconds; expires)
    duly:backlog:JOB        set    the runs that events have started, until they end
    duly:backlogs           hash   job -> the bytes of those runs' batches and large payloads
    duly:burst:JOB KEY      string the run that gathers a batch or a debounce (expires)
    duly:unpolled:ID        string marks a poll that failed, whose events are free again (expires)
    duly:receipt:TOKEN      string the answer to a request that may be sent again (expires)
    duly:effect:KEY         string an effect's intent, or its result (which expires)
    duly:state:NAME         hash   what a flow or job keeps between runs
    duly:jobs               hash   the published jobs: name -> the jobs and files it is made from
    duly:paused             set    the jobs that `duly pause` has paused
    duly:resumed            hash   job -> when it was last resumed, in seconds
    duly:stagger            hash   "JOB CLOCK" -> its automatic offset, in seconds
    duly:feed:NAME          stream events that have yet to reach the log files ("journal"),
                                   "sentry", or a collector of "traces"
    duly:feed:NAME:turn     string the one process that is reading it (expires)
    duly:counters           hash   "KIND WHICH NAME" -> a count for Prometheus
    duly:notices            hash   inbox items that no step waits on; their entry is "notice KEY"
    duly:troubles:NAME      hash   failing, capped, missed, undelivered -> since when a job has been so
    duly:alerts             list   alerts that have yet to be sent (the latest 1,000)
    duly:alerts:batch       string those of them whose run is being recorded
    duly:outbox:CHANNEL     zset   the entries that have a message for a channel, in order
    duly:outboxes           set    the channels that have any
    duly:spend:PERIOD       hash   a day's, week's or month's accounts: NAME, or "" for the
                                   workspace -> what counts against its caps (expires)
    duly:costs:DAY          hash   "NAME MODEL" -> what it spent. NAME -> its runs (expires)
    duly:reserved           hash   TOKEN -> a reservation that is not settled, and whose it is
    duly:holds              hash   a model or a provider -> why no call may go to it, and until when
    duly:skips:NAME         zset   running totals of its runs that found no work, by the quarter
                                   of an hour (expires)
    duly:ticket:DIGEST      string whom a link signs in to the dashboard (expires)
    duly:session:DIGEST     string "N PERSON": good while duly:meta's signed_out is N (expires)
    duly:token:LOGIN        hash   sealed, serial: an OAuth token. holder, due: who refreshes it

Ended runs are announced on the channel that `done` names. Job entries and the schedulers' lock are
RedBeat's own keys.
"""

FORMAT = 1

META = "duly:meta"
GRAPH = "duly:graph:"
RUN = "duly:run:"
LOG = "duly:log:"
ID = "duly:id:"
PARKED = "duly:parked:"
RUNS = "duly:runs"
RUNS_OF = "duly:runs:"
RANGES = "duly:ranges:"
OPEN = "duly:open"
ENDED = "duly:ended:"
LANE = "duly:lane:"
LANES = "duly:lanes"
WAKEUP = "duly:wakeup:"
TIMERS = "duly:timers"
INBOX = "duly:inbox"
LEASES = "duly:leases"
EXECUTOR = "duly:executor:"
KNOWS = "duly:knows:"
HELD = "duly:held:"
HOOKS = "duly:hooks"
ARRIVAL = "duly:arrival:"
ARRIVALS = "duly:arrivals:"
STAGED = "duly:staged:"
BACKLOG = "duly:backlog:"
STATE = "duly:state:"
JOBS = "duly:jobs"
PAUSED = "duly:paused"
RESUMED = "duly:resumed"
STAGGER = "duly:stagger"
FEED = "duly:feed:"
COUNTERS = "duly:counters"
NOTICES = "duly:notices"
ALERTS = "duly:alerts"
ALERT_BATCH = "duly:alerts:batch"
SPEND = "duly:spend:"
COSTS = "duly:costs:"
TOKEN = "duly:token:"
SKIPS = "duly:skips:"
TICKET = "duly:ticket:"
SESSION = "duly:session:"
EFFECT = "duly:effect:"
PROBE = "duly:receipt:restore"
REPLICATED = "duly:replicated"  # a channel that nobody hears: see Link

HOLD = "restored"  # the notice that holds schedules and effects after a restore
KEEP_MS = 30 * 86_400_000  # how long the keys of events and effects last


def done(run: str, db: int) -> str:
    """Name the channel for a run's end. A server's channels are shared by all of its databases."""
    return f"duly:done/{db}:{run}" if db else f"duly:done:{run}"


def split_lane(name: str) -> tuple[str, str]:
    """Return a lane's step and queue."""
    queue, _, step = name.removeprefix("alone|").partition("|")
    return step, queue.partition("/")[2] if queue.startswith("@") else queue


def lane(queue: str, step: str, *, alone: bool = False, host: str = "") -> str:
    """Name a lane. An async step that must not share an event loop waits in one of its own."""
    return f"{'alone|' * alone}{host and f'@{host}/'}{queue}|{step}"
