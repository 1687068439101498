"""The commands that read the same history as the pages."""


def test_listing_and_showing_runs_does_not_import_celery(site):
    site.write("beat/jobs.toml", '[disk]\ncommand = "df"\nverify = "true"')
    site.duly("run", "disk")
    site.env["PYTHONPROFILEIMPORTTIME"] = "1"
    for command in (["runs"], ["show", "disk"]):
        lines = site.duly(*command).stderr.splitlines()
        imported = {line.rpartition("|")[2].strip() for line in lines}
        assert "duly.ledger" in imported
        assert not imported & {"celery", "kombu"}
