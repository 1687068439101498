"""A workspace's files, read into validated settings, and watched for changes."""
