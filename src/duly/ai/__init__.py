"""Prompt jobs and `ask`: model calls, tools, and outside agents.

A prompt job is a pydantic-ai agent (agent.py), with the same capability that a user's own agent has.
That makes each operation of the agent's loop a checkpoint or an effect of its step (durability.py,
conversations.py). calls.py reserves a call's worst case and settles it. fallbacks.py sends the calls
of a prompt, and metered_models.py those of a user's agent.
"""
