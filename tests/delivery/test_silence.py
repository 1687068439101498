import pytest

from duly import ask, deliver, flow
from duly.jobs.silence import is_silent

SILENT = [None, [], "", " \n", "NO_REPLY", "no_reply", "**NO_REPLY**.", "NO_REPLY NO_REPLY\n"]
SILENT += [
    '{"action": "NO_REPLY"}',
    {"action": "NO_REPLY"},
    "<think>" + "hm " * 900 + "</think>no_reply",
]
SILENT += ["ANNOUNCE_SKIP", "REPLY_SKIP", "[SILENT]", "words " * 900 + "NO_REPLY", "HEARTBEAT_OK"]
SILENT += ["HEARTBEAT_OK " + "x" * 300, "All fine. **HEARTBEAT_OK**"]
SILENT += ["[SILENT] Nothing has changed.", "Nothing has changed.\n[SILENT]"]
SPOKEN = [0, False, "0", "{}", "...", "No reply", "NO_REPLY means silence", "SEND_NO_REPLY"]
SPOKEN += ["Mail from no_reply", "HEARTBEAT_OK " + "x" * 301, "It said HEARTBEAT_OK, and died"]
SPOKEN += ["HEARTBEAT_OKAY", {"action": "NO_REPLY", "but": "this"}, "We got ANNOUNCE_SKIP"]


@pytest.mark.parametrize("output", SILENT + SPOKEN, ids=lambda output: repr(output)[:30])
def test_which_of_a_models_outputs_are_silent(output):
    assert is_silent(output, from_model=True) == (output in SILENT)


@pytest.mark.parametrize(
    "text", ["web OK\ndb NO_REPLY\n", "HEARTBEAT_OK 3 of 4 hosts", "no_reply", "NO_REPLY: ?"]
)
def test_what_a_command_prints_beside_a_token_is_real_output(post, chat, text):
    post.job(text)
    assert (post.start().delivery.state, chat.texts) == ("delivered", [text.strip()])
    assert len(list(post.root.glob("reports/job/*.md"))) == 1


def test_a_models_narration_before_a_token_is_silent(post, chat):
    post.kit.replace("duly.ask", lambda *_, **__: "Nothing needs attention.\n\nNO_REPLY")
    run = post.kit.run(flow("asking", ask("Any news?") | deliver("team")))
    assert (run.delivery.state, chat.requests) == ("silent", [])


@pytest.mark.parametrize("text", ["NO_REPLY\n", "HEARTBEAT_OK", ""])
def test_a_token_alone_is_kept_but_not_sent_held_or_asked_about(post, chat, text):
    post.at("2027-03-01T03:00Z")
    post.job(text, more="approve = true")
    run = post.start()
    assert (run.state, run.output, run.delivery.state) == ("succeeded", text, "silent")
    assert chat.requests == post.inbox == []
