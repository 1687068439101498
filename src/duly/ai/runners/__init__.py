"""Outside agents, which a job chooses with `runner`: Claude Code and OpenClaw."""
