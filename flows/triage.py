"""Flag the urgent mail and archive the newsletters. The model only sorts: it cannot touch the mailbox."""

from pydantic import BaseModel

from duly import Skip, ask, current_run, flow, perform, step
from flows import mail


class Urgent(BaseModel):
    id: int
    why: str


class Verdict(BaseModel):
    urgent: list[Urgent]
    newsletters: list[int]


@step(needs=mail.LOGIN, autoretry_for=mail.PASSING, retry_backoff=10)
def unsorted() -> list[mail.Letter]:
    state = current_run().state
    with mail.mailbox() as box:
        # A server that renumbers its letters says so, and the old cursor then means nothing.
        numbering = box.folder.status("INBOX", ["UIDVALIDITY"])["UIDVALIDITY"]
        last = state["last"] if state.get("numbering") == numbering else 0
        new = [x for x in mail.unread_since(box, days=7) if x > last][: mail.MOST]
        if not new:
            raise Skip("no new mail")
        state.update(numbering=numbering, last=new[-1])
        return mail.read(box, new)


@step(autoretry_for=mail.PASSING, retry_backoff=10)
def file_away(urgent: list[int], newsletters: list[int]) -> None:
    def file() -> None:
        with mail.mailbox() as box:
            for letter in urgent:  # box.flag() would also expunge what is marked as deleted
                status, said = box.client.uid("STORE", str(letter), "+FLAGS", r"(\Flagged)")
                if status != "OK":
                    raise box.client.error(f"A letter could not be flagged: {said}")
            if newsletters:
                box.move(list(map(str, newsletters)), mail.folder(box, r"\Archive", r"\All"))

    run = current_run()
    run.once(run.key, file, idempotent=True)


sort = ask(prompt_file="flows/prompts/email-triage.md", model="data", returns=Verdict)


@flow("email-triage")
def triage() -> str:
    """Return a line for each urgent letter. With none, nothing is sent."""
    letters = {letter.id: letter for letter in unsorted()}
    verdict: Verdict = perform(sort, list(letters.values()))
    urgent = {x.id: x.why for x in verdict.urgent if x.id in letters}
    file_away(list(urgent), sorted(letters.keys() & set(verdict.newsletters) - urgent.keys()))
    return "\n".join(
        f"- {letters[x].sender}: {letters[x].subject}. {why}" for x, why in urgent.items()
    )
