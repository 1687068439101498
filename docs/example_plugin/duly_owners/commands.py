import click

from duly.cli.options import deployment


@click.command()
def owners() -> None:
    """List each job with its owner."""
    # Imported here, so that `duly --help` stays quick.
    from duly.jobs.current import job_registry
    from duly_owners.settings import OwnedJob

    for name, job in job_registry(deployment()).jobs.items():
        click.echo(f"{name}: {job.policy.of(OwnedJob).owner}")


COMMANDS = [owners]
