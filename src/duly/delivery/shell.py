"""A shell line as a channel. It gets the message on stdin, and its status says if it was sent."""

from duly.delivery.extensions import MaybeSent, NotSent, Sender
from duly.worker import commands

_CANNOT_START = (126, 127)
_TRY_LATER = 75  # EX_TEMPFAIL, by which it says that it has sent nothing


class CommandSender(Sender):
    def send(self, parts: list[str], index: int, key: str) -> None:
        line = dict(self.channel)["command"]  # as it is written: the shell expands its variables
        env = {"DULY_KEY": key}
        ending = commands.run(
            commands.Command(line=line, stdin=parts[index], env=env, pipefail=True)
        )
        try:
            ending.check("its command")
        except commands.CommandFailed as error:
            # It may have failed after sending.
            if ending.status not in (_TRY_LATER, *_CANNOT_START):
                raise MaybeSent(str(error)) from None
            raise NotSent(str(error), final=ending.status in _CANNOT_START) from None
