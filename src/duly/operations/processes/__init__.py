"""Starting a deployment's processes, keeping them running, and saying how they are."""
