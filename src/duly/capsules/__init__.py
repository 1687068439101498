"""Capsules: a fresh folder or git worktree for each run, with an optional sandbox."""
