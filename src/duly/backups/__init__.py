"""`duly backup` and `duly restore`."""
