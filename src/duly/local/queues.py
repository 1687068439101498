"""Which queues a deployment uses."""

from duly.celery import registry
from duly.celery.worker_app import plain_tasks
from duly.jobs.current import job_registry
from duly.operations.deployment import Deployment


def queues_in_use(deployment: Deployment) -> list[str]:
    """Return every queue that the deployment's steps, tasks and jobs name."""
    engine = deployment.engine
    graphs = [engine.graph(task, task.run_policy.queue, None) for task in registry.tasks.values()]
    names = {position.node.queue for graph in graphs for position in graph.positions}
    names |= {job.policy.queue or "" for job in job_registry(deployment).jobs.values()}
    for task in plain_tasks(engine):
        options = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
        route = engine.app.amqp.router.route(options, task.name)
        names.add(route["queue"].name if "queue" in route else "")
    return sorted((names | set(engine.app.amqp.queues)) - {""})
