import pytest

from duly.jobs.reasoning import without_reasoning
from support.provider import Reply

ANSWER = "Two builds failed."


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>hm</think>\n\n{ANSWER}",
        f"\n<Thinking>a\nb</Thinking><thought>c</thought> {ANSWER}",
        f"Let me count.</think>{ANSWER}",
        f"[THINK]hm[/THINK]{ANSWER}",
        f"Let me count.\n</think>\n\n{ANSWER}",
    ],
)
def test_reasoning_is_left_out(reply):
    assert without_reasoning(reply) == ANSWER


@pytest.mark.parametrize(
    "reply",
    [
        "Wrap it in <think> and </think> tags.",
        "Like so:\n```\n<think>\nhm\n</think>\n```\n",
        " a\n",
    ],
)
def test_an_answer_that_quotes_the_tags_is_unchanged(reply):
    assert without_reasoning(reply) == reply


@pytest.mark.parametrize("tools", ["", 'tools = ["read"]'])
def test_a_job_gives_only_the_answer_and_fails_if_there_is_none(home, provider, tools):
    home.job(tools)
    provider.script = [Reply(f"<thinking>hm</thinking>{ANSWER}"), Reply("<thinking>I wonder")]
    assert home.run().output == ANSWER
    assert "its reasoning, and no answer" in home.run().error
