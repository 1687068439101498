from duly.delivery.extensions import Channel, Message, NotSent, Sender


class Logbook(Channel):
    key = "logbook"
    logbook: str  # the file's path

    def sender(self, name: str, message: Message) -> Sender:
        return LogbookSender(name, self, message)


class LogbookSender(Sender):
    def send(self, parts: list[str], index: int, key: str) -> None:
        try:
            file = open(self.option("logbook"), "a", encoding="utf-8")  # noqa: SIM115
        except OSError as error:
            raise NotSent(str(error)) from None  # so duly may try again
        with file:
            print(f"{self.message.name}: {parts[index].strip()}", file=file)


CHANNELS = [Logbook]
