"""Jobs: a trigger bound to work. Each compiles to an ordinary flow."""
