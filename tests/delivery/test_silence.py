import pytest

from duly.policies.silence import is_silent

SILENT = [None, [], "", " \n", "NO_REPLY", "no_reply", "**NO_REPLY**.", "NO_REPLY NO_REPLY\n"]
SILENT += [
    '{"action": "NO_REPLY"}',
    {"action": "NO_REPLY"},
    "<think>" + "hm " * 900 + "</think>no_reply",
]
SILENT += ["ANNOUNCE_SKIP", "REPLY_SKIP", "[SILENT]", "words " * 900 + "NO_REPLY", "HEARTBEAT_OK"]
SILENT += ["HEARTBEAT_OK " + "x" * 300, "All fine. **HEARTBEAT_OK**"]
SPOKEN = [0, False, "0", "{}", "...", "No reply", "NO_REPLY means silence", "SEND_NO_REPLY"]
SPOKEN += ["Mail from no_reply", "HEARTBEAT_OK " + "x" * 301, "It said HEARTBEAT_OK, and died"]
SPOKEN += ["HEARTBEAT_OKAY", {"action": "NO_REPLY", "but": "this"}, "We got ANNOUNCE_SKIP"]


@pytest.mark.parametrize("output", SILENT + SPOKEN, ids=lambda output: repr(output)[:30])
def test_which_outputs_are_silent(output):
    assert is_silent(output) == (output in SILENT)


@pytest.mark.parametrize(
    "text", ["Checking mail...\nHEARTBEAT_OK", "Nothing needs attention.\n\nNO_REPLY", ""]
)
def test_narration_before_a_token_is_kept_but_not_sent_held_or_asked_about(post, chat, text):
    post.at("2027-03-01T03:00Z")
    post.job(text, more="approve = true")
    run = post.start()
    assert (run.state, run.output, run.delivery.state) == ("succeeded", text, "silent")
    assert chat.requests == post.inbox == []
