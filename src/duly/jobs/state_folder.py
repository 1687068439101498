"""A job's state as its shell lines see it: the folder `$DULY_STATE`, with a file for each key."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from duly.errors import InvalidValue
from duly.secrets import references
from duly.worker import commands
from duly.worker.commands import BadOutput, Command, CommandResult
from duly.worker.context import current_run

# The keys that can be files. Those of `seen` and `remember` start with "duly.".
_NAME = re.compile(r"(?!duly\.|\.\.?$)[^/\x00]{1,200}")
_CONCEALED = "duly.concealed"  # marks a text that refers to its secrets, and does not hold them
_MAX_READ = 2**17  # bytes: more than a value may have, so the state refuses it and says why


def run(spec: Command) -> CommandResult:
    """Run a shell line. If it succeeds, what it has changed in the folder changes in the state."""
    if spec.wrapper:  # a sandbox sees no folder but its own
        return commands.run(spec)
    state = current_run().state
    with tempfile.TemporaryDirectory(prefix="duly-state-") as name:
        folder, before = Path(name), dict(_files(state))
        for key, content in before.items():
            (folder / key).write_bytes(content)
        for path in [*folder.iterdir(), folder] if spec.user and not os.geteuid() else ():
            with suppress(LookupError):  # starting the command says that there is no such user
                shutil.chown(path, str(spec.user))
        ending = commands.run(spec.model_copy(update={"env": spec.env | {"DULY_STATE": name}}))
        if not ending.status:
            try:
                _save(folder, before, state)
            except InvalidValue as error:  # a retry would repeat the command, to the same end
                raise BadOutput(f"The command ran to its end, but $DULY_STATE: {error}") from None
    return ending


def _files(state: MutableMapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    for key in (key for key in state if _NAME.fullmatch(key) and len(key.encode()) < 250):
        value = state[key]
        if isinstance(value, dict) and _CONCEALED in value:
            try:
                value = from_json(references.reveal(value[_CONCEALED].encode()))
            except references.SecretChanged:  # what was made with the old secret is of no use
                continue
        yield key, value.encode() if isinstance(value, str) else to_json(value)


def _save(folder: Path, before: dict[str, bytes], state: MutableMapping[str, Any]) -> None:
    names = set(os.listdir(folder)) if folder.is_dir() else set()
    for key in before.keys() - names:
        del state[key]
    for key in sorted(names):
        if (content := _read(folder / key)) != before.get(key):
            # Reading the key first has the ledger detect another run's change to it.
            was_text = isinstance(old := state.get(key, ""), str) or (
                isinstance(old, dict) and _CONCEALED in old
            )
            state[key] = _value(key, content, as_text=was_text)


def _read(path: Path) -> bytes:
    """It follows no link, since the worker may be root and the command's user not."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _NAME.fullmatch(path.name) and path.is_file():
                return os.read(descriptor, _MAX_READ)
        finally:
            os.close(descriptor)
    raise InvalidValue(f"{path.name!a} must be a plain file, whose name does not start with duly.")


def _value(key: str, content: bytes, *, as_text: bool) -> object:
    """What a Python step has stored as other than text stays so, if the file is still JSON."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        if len(content) < _MAX_READ:
            raise InvalidValue(f"{key!a} is not UTF-8. Pipe it through base64.") from None
        text = content.decode(errors="replace")
    if (stored := references.conceal(to_json(text))).startswith(references.MARK):
        return {_CONCEALED: stored.decode()}
    with suppress(ValueError):
        return text if as_text else from_json(text)
    return text
