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
        ("runtime/supervisor.py", r"if running := .*:", "if False:"),
    ),
    "open-gate": (
        "had two holders",
        ("ledger/lua/lib/gates.lua", r"places\) < limit", "places) < limit + 9"),
    ),
    "blind-resend": (
        "was received 2 times",
        ("runtime/records.py", r"resend=self\.idempotent", "resend=True"),
    ),
    "skipped-slot": (
        "0 records of the slot",
        ("ledger/lua/fire.lua", r"local new = not", "local new = spec.slot % 5 > 0 and not"),
    ),
    "no-cap": (
        "against a cap",
        ("ledger/lua/reserve.lua", r"cap\.limit - \(account", "1e9 - (account"),
    ),
    "lost-run": (
        "is lost",
        (
            "ledger/lua/submit.lua",
            r"\nbegin\(",
            "\nif request.run.id:find('^chain.*77$') then return '{\"outcome\":\"created\"}' end\nbegin(",
        ),
    ),
    "double-event": (
        "started 2 runs",
        ("ledger/lua/admit.lua", r"text and cjson\.decode\(text\) or \{\}", "{}"),
    ),
    "changed-value": (
        "a changed value",
        ("runtime/attempt.py", r"self\.as_stored\(output\)", "output.replace(b'-Inf', b'Inf')"),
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
        ("ledger/lua/sweep.lua", r"if gap > 3 \* request\.beat or gap < 0", "if false"),
        (
            "ledger/lua/sweep.lua",
            r"ipairs\(request\.renew\)",
            "ipairs(gap > 3000 and {} or request.renew)",
        ),
    ),
    "kept-keys": (
        "duly:knows:",
        ("ledger/lua/lib/claims.lua", r"'duly:knows:' \.\. executor", "'none'"),
    ),
}


def plant(package, name):
    for file, pattern, replacement in PLANTS[name][1:]:
        text, count = re.subn(pattern, replacement, (package / file).read_text())
        if not count:
            raise SystemExit(f"{file} no longer has {pattern!r}, so {name} cannot be planted.")
        (package / file).write_text(text)
