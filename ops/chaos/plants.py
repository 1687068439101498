"""Faults to plant in a copy of the package, to show that the checker would see them.

Each has words that the checker must then say, and edits: a file, a pattern in it, and what replaces that.
"""

import re

PLANTS = {
    "no-fence": (
        "superseded attempt",
        (
            "ledger/lua/lib/claims.lua",
            r" and step.executor == executor and step.attempt == attempt",
            "",
        ),
        (
            "ledger/lua/lib/claims.lua",
            r"call\('DEL', 'duly:executor:' \.\. executor, ",
            "call('DEL', ",
        ),
        (
            "worker/supervisor.py",
            r"if child\.pid != self\._worker_pid and \(running := .*:",
            "if False:",
        ),
    ),
    "open-semaphore": (
        "had two holders",
        ("ledger/lua/lib/semaphores.lua", r"permits\) < limit", "permits) < limit + 9"),
    ),
    "blind-resend": (
        "was received 2 times",
        ("worker/effects.py", r"resend=self\.idempotent", "resend=True"),
    ),
    "skipped-slot": (
        "0 records of the slot",
        ("ledger/lua/fire.lua", r"local new = not", "local new = spec.slot % 5 > 0 and not"),
    ),
    "no-cap": (
        "against a cap",
        ("budgets/lua/reserve.lua", r"cap\.limit - \(account", "1e9 - (account"),
    ),
    "lost-run": (
        "is lost",
        (
            "ledger/lua/include/submitting.lua",
            r"\n  start_run\(",
            "\nif spec.id:find('^chain.*77$') then return { outcome = 'created' } end\nstart_run(",
        ),
    ),
    "double-event": (
        "started 2 runs",
        ("hooks/lua/admit.lua", r"text and cjson\.decode\(text\) or \{\}", "{}"),
    ),
    "changed-value": (
        "a changed value",
        ("worker/execute.py", r"attempt\.as_stored\(output\)", "output.replace(b'-Inf', b'Inf')"),
    ),
    "lost-timer": (
        "has lost its timer",
        (
            "ledger/lua/lib/waits.lua",
            r"if due then",
            "if due and not step.entry:find('sleep.*7$') then",
        ),
    ),
    "no-gap": (
        "interrupted by the freeze",
        ("ledger/lua/sweep.lua", r"if gap > 3 \* request\.heartbeat or gap < 0", "if false"),
        (
            "ledger/lua/sweep.lua",
            r"ipairs\(request\.renew\)",
            "ipairs(gap > 3000 and {} or request.renew)",
        ),
    ),
    "doubled-rows": (
        "has 2 rows in history",
        ("history/store.py", r"for table in DETAILS:", "for table in DETAILS[1:]:"),
        (
            "ledger/lua/saved.lua",
            r"if score == request\.scores\[index\]",
            "if score and (index > 1 or now % 2 == 0)",
        ),
    ),
    "forgetful-replay": (
        "repeated a recorded call",
        (
            "celery/functions/api.py",
            r"call = calls\.of_step\(",
            "current_function().is_replaying and 'follow' in step.name and step.function(*args); "
            "call = calls.of_step(",
        ),
    ),
    "kept-keys": (
        "duly:serves:",
        ("ledger/lua/lib/claims.lua", r"'duly:serves:' \.\. executor", "'none'"),
    ),
}


def plant(package, name):
    for file, pattern, replacement in PLANTS[name][1:]:
        text, count = re.subn(pattern, replacement, (package / file).read_text())
        if not count:
            raise SystemExit(f"{file} no longer has {pattern!r}, so {name} cannot be planted.")
        (package / file).write_text(text)
