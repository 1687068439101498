"""`adopt(app, durable=True)`. Celery's own code runs the canvas, and each message is a run.

publishing.py records a message in place of publishing it, and intake.py records one that a worker
takes from the broker. execution.py runs it through Celery's tracer. After a time limit, a revoke or
a lost worker, the run's error handler tells Celery.

What the tracer sends and stores after the task's body is held in a batch (batches.py, results.py),
which ledger/lua/lib/tasks.lua applies with the commit. The ledger counts a chord's parts (chords.py).
"""
