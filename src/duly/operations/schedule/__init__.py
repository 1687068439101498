"""Jobs: what runs when, changing that, and moving it in and out."""
