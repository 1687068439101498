"""Prompt jobs and `ask`: model calls, tools, and outside agents."""
