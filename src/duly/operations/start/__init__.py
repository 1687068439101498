"""A first workspace, and the demo."""
