"""A shell line as a channel. It gets the message on stdin, and its status says if it was sent."""

from duly.delivery.sender import Refused, Sender, Unsure
from duly.runtime import commands

_CANNOT_START = (126, 127)
_TIMED_OUT = 124  # the status of timeout(1)


class Command(Sender):
    def send(self, parts: list[str], index: int, key: str) -> None:
        line, env = self.channel.command or "", {"DULY_KEY": key}
        ending = commands.run(commands.Command(line=line, stdin=parts[index], env=env))
        try:
            ending.check("its command")
        except commands.CommandFailed as error:
            # A shell reports a child that a signal has killed as 128 and the signal's number.
            if ending.status < 0 or ending.status == _TIMED_OUT or 128 < ending.status < 160:
                raise Unsure(str(error)) from None
            raise Refused(str(error), final=ending.status in _CANNOT_START) from None
