"""The job files of agent runners, OpenClaw, Hermes Agent and nanobot, and what they share."""
