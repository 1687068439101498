"""Events from outside: who may send them, what they must look like, and how they are stored."""
