"""Faults to plant in a copy of the package, to show that the checker would see them.

Each has the check that must catch it, and edits: a file, a pattern in it, and what replaces that.
"""

import re

PLANTS = {
    "no-fence": (
        "steps",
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
        ("runtime/warden.py", r"if running:", "if False:"),
    ),
    "open-gate": ("locks", ("ledger/lua/lib/gates.lua", r"< gate\.limit", "< gate.limit + 9")),
    "blind-resend": ("effects", ("runtime/records.py", r"resend=self\.idempotent", "resend=True")),
    "skipped-slot": (
        "slots",
        ("ledger/lua/fire.lua", r"local new = not", "local new = spec.slot % 5 > 0 and not"),
    ),
    "no-cap": ("budgets", ("ledger/lua/reserve.lua", r"cap\.limit - \(account", "1e9 - (account")),
    "lost-run": (
        "runs",
        (
            "ledger/lua/submit.lua",
            r"\nbegin\(",
            "\nif request.run.id:find('^chain.*77$') then return '{\"outcome\":\"created\"}' end\nbegin(",
        ),
    ),
    "kept-keys": ("leaks", ("ledger/lua/lib/claims.lua", r"'duly:knows:' \.\. executor", "'none'")),
}


def plant(package, name):
    for file, pattern, replacement in PLANTS[name][1:]:
        text, count = re.subn(pattern, replacement, (package / file).read_text())
        if not count:
            raise SystemExit(f"{file} no longer has {pattern!r}, so {name} cannot be planted.")
        (package / file).write_text(text)
