"""Makes a shell line fail when a command inside one of its pipes does.

`set -o pipefail` is not enough. Debian's dash lacks it; it takes a command that `| head` has cut
off, or a `grep` that found nothing, for a failure; and it hides a failure behind the status 1 of a
`grep -q`. So bash runs the line as it is written, and reports each pipe's statuses on stderr.
"""

import os
import re
import shutil
import signal

_CUT_OFF = 128 + signal.SIGPIPE
_CURL_CUT_OFF = 23
_MAY_BE_CUT_OFF = (
    1,
    23,
    101,
    120,
)  # how Node, Python, curl and Rust end when their reader has gone
_XARGS_FAILED = 123
_SAYS_CUT_OFF = re.compile(r"(?i)broken ?pipe|EPIPE")  # from programs that catch the signal
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\$`])*"|(?<!\S)#[^\n]*""", re.S)
_PIPE = r"(?<![|>])\|(?!\|)&?\s*"
_GREP = r"(?:\S*/)?(?:[efz]?grep|rg|pgrep)\s"
# What may stand before a command: a keyword, a variable, or a program that passes its status on.
_BEFORE = (
    r"(?:(?:if|then|else|do|\{|\w+=\S*"
    r"|(?:\S*/)?(?:timeout|nice|ionice|stdbuf|env|command|sudo|git)(?:\s+[-\d]\S*)*)\s+)*"
)
_XARGS = r"(?:\S*/)?xargs(?:\s+[-\d{%_]\S*)*\s+"
_GREP_COMPLAINS = re.compile(r"(?m)^\S*(?:grep|rg): (?!.*binary file matches)")
_IN_A_PIPE = (
    "that is the status of a command inside a pipe. "
    "If that is no fault, write `{ COMMAND || true; } | ...`, or set pipefail = false"
)
_READERS = (
    rf"head\b|read\b|{_GREP}[^|]*-(?:\w*[qml]|-quiet)|sed\s[^|]*q\b|g?awk\s.*exit|while\s.*break"
)
_MAY_STOP_EARLY = rf"(?:\S*/)?(?:(?:head|read|sed|g?awk)\b|{_GREP})|$"  # $: a subshell
_STOPS_EARLY = re.compile(rf"{_PIPE}[({{\s]*(?:\S*/)?(?:{_READERS})")
_REPORT = re.compile(r"The commands of a pipe exited with ([\d ]+)\.\n")
# A pipe's statuses last until the next command ends, so the trap can see the same ones twice. It has
# its own copy of stderr, which the line may redirect into its output.
_TRAP = (
    "exec 19>&2; duly_seen=; duly_pipe() { local IFS=' '; "
    'if [[ $* != "$duly_seen" && " ${*:1:$#-1}" == *" "[1-9]* '
    f'&& "${{*:1:$#-1}}" != {_CUT_OFF} ]]; '
    'then echo "The commands of a pipe exited with $*." >&19; duly_seen=$*; duly_stop "$@"; fi; '
    """duly_seen=$*; }; trap 'duly_pipe "${PIPESTATUS[@]}"' DEBUG EXIT; """
)


class Pipes:
    def __init__(self, shell: str, line: str) -> None:
        self._shell, self._line, self._code = shell, line, _QUOTED.sub("_", line).strip()
        self._greps, self._xargs_greps = self._indexes(_GREP), self._indexes(_XARGS + _GREP)
        self._greps |= self._xargs_greps
        # Where more follows a pipe, as in `a | b && c`, the shell itself must know of a failure.
        followed = re.search(rf"(?s){_PIPE}.*(&&|\|\||[;\n)`])", self._code)
        self._stops_early = bool(_STOPS_EARLY.search(line))
        self._pipefail = bool(followed and not self._greps and not self._stops_early)

    def _indexes(self, program: str, *, with_last: bool = False) -> set[int]:
        """Return the positions at which a program stands in any of the line's pipes."""
        return {
            index
            for pipe in re.split(r"&&|\|\||[;\n(`]", re.sub(_PIPE, "|", self._code))
            for index, command in enumerate(pipe.split("|")[: None if with_last else -1])
            if re.match(rf"\s*{_BEFORE}(?:{program})", command)
        }

    def _stop(self) -> str:
        """Return a function that ends `a | head && b` before `b`, if `a` has surely failed.

        A command whose reader may have gone first is judged only at the end, by its stderr.
        """
        follows = re.findall(r"&&|\|\||[;\n]", re.split(_PIPE, self._code, maxsplit=1)[-1])
        if self._pipefail or set(follows) != {"&&"}:
            return "duly_stop() { :; }; "
        # Each pattern matches INDEX:STATUS:STATUS OF THE NEXT COMMAND.
        excused = ["*:0:*", f"*:{_CUT_OFF}:*", *(f"{index}:1:*" for index in self._greps)]
        excused += [f"{index}:{_XARGS_FAILED}:*" for index in self._xargs_greps]
        for status in _MAY_BE_CUT_OFF if self._stops_early else ():
            readers = self._indexes(_MAY_STOP_EARLY, with_last=True)
            excused += [f"*:{status}:[1-9]*", *(f"{index - 1}:{status}:*" for index in readers)]
        return (
            "duly_stop() { local i=0; while (($# > 1)); do "
            f"case $((i++)):$1:$2 in {'|'.join(excused)}) shift;; *) exit $1;; esac; done; }}; "
        )

    def arguments(self) -> list[str]:
        """Return the program that runs the line, with its arguments."""
        shell, line = self._shell, self._line
        name = os.path.basename(shell)
        if name not in ("sh", "bash") or not re.search(_PIPE, self._code):
            return [shell, "-c", line]
        if not (bash := shell if name == "bash" else shutil.which("bash", path=os.defpath)):
            # BusyBox and the BSDs have the option.
            option = "command set -o pipefail 2>/dev/null; "
            harmless = not self._greps and not self._stops_early
            return [shell, "-c", option * harmless + line]
        is_dash = os.path.realpath(shutil.which(shell) or shell).endswith("/dash")
        # `echo` and braces as dash has them. With --posix as well, `echo -n` would print the -n.
        options = ["-O", "xpg_echo", "+B"] if is_dash else ["--posix"] * (name == "sh")
        options += ["-o", "pipefail"] * self._pipefail
        return [bash, *options, "-c", self._stop() + _TRAP + line, shell]

    def status_of(self, status: int, stderr: str) -> tuple[int, str]:
        """Return the line's status with its pipes taken into account, and its own stderr."""
        reports, stderr = _REPORT.findall(stderr), _REPORT.sub("", stderr)
        is_handled = self._pipefail or re.search(rf"(?s){_PIPE}.*\|\|", self._code)
        if is_handled and not self._pipefail and re.search(rf"{_PIPE}[^|;\n]*&&", self._code):
            # In `a | head && b || c`, the `||` learns of a failure only if `head` fails too.
            reports = [x for x in reports if status or x.endswith(" 0")]
            is_handled = None
        # Status 1 may come from a last command that found nothing because an earlier one failed.
        if status == 1 or (status == 0 and not is_handled):
            failures = (self._failure([*map(int, x.split())], stderr) for x in reports)
            if failure := next(filter(None, failures), 0):
                return failure, stderr.strip() or _IN_A_PIPE
        return status, stderr

    def _failure(self, statuses: list[int], stderr: str) -> int:
        says_so = _SAYS_CUT_OFF.search(stderr)
        for index, status in enumerate(statuses[:-1]):
            cut_off = status == _CUT_OFF or (
                self._stops_early and (says_so or status == _CURL_CUT_OFF)
            )
            found_nothing = status == 1 and index in self._greps
            if status == _XARGS_FAILED and index in self._xargs_greps:
                found_nothing = not _GREP_COMPLAINS.search(stderr)  # xargs hides grep's status
            if status and not (cut_off or found_nothing):
                return status
        return 0
