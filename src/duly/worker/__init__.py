"""The processes that claim steps from the ledger, run them, and commit their outcomes.

A worker has one supervisor and a pool of executors. Executors run the steps. The supervisor runs no
user code, so it can always renew leases and enforce time limits.

Start with executor.py, which claims and commits, and execute.py, which runs one attempt.

Executors claim steps by themselves, because a message through kombu and the prefork pool costs more
than a whole step does here. Such a message can also be lost between the pop and its acknowledgement,
and that pool stops enforcing time limits while it reconnects.

The supervisor is a process, so that it can fork safely and outlive `kill -9` of the worker. Executors
show it their steps and deadlines in shared memory (status_table.py), and remote controls reach them
in the same way (controls.py). If the supervisor dies, a shell in each executor's process group kills
that group.

An idle worker has one sync executor, because quick steps do better in one, where their commits share
an fsync. pool.py starts more when all are behind. If an urgent or starved step has waited for half a
second, it starts a spare executor beyond the pool's size, which takes only such steps and then exits.

With `-P`, a child of Celery's prefork pool gets a job that says only "claim some steps"
(prefork_executor.py). Threads, greenlets and `solo` get one claimed step a job (thread_executor.py).
"""
