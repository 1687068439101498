"""The dashboard's own pages. In each module, `show` answers a GET and `act` a POST."""

from duly.web.dashboard import Page, Panel
from duly.web.pages import audit, bulk, inbox, run, runs, status

PAGES = [
    Page("/", status.show_home, nav="Home", order=10),
    Page("/runs", runs.show, bulk.act, nav="Runs", order=20),
    Page("/runs/{id:path}", run.show, run.act),
    Page("/inbox", inbox.show, inbox.act, nav="Inbox", order=30),
    Page("/workers", status.show_workers, nav="Workers", order=60),
    Page("/audit", audit.show, nav="Audit", order=70),
]
PANELS = [
    Panel("run", "", run.live_panel, 20),
    Panel("run", "", run.values_panel, 40),
    Panel("run", "", run.log_panel, 90),
]
