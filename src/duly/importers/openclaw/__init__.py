"""OpenClaw's scheduled jobs: where they are kept, how they are spelt, and what they mean."""
