"""`duly simulate`: the coming days on a fast clock, with the work left out."""
