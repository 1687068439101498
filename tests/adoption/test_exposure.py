"""Adopting an app gives a client of its broker nothing new to run, and misleads no other app."""

from duly import ask, flow
from support import until

APP = """
    import os
    from celery import Celery
    from duly import adopt

    def make(name):
        return adopt(Celery(name, broker=os.environ["DULY_REDIS_URL"]))

    app = make("proj")

    @app.task(name="touch", ignore_result=True)
    def touch(name):
        open(name, "w").close()
"""
CLIENT = """
import os
from celery import Celery, signature

app = Celery(broker=os.environ["DULY_REDIS_URL"])
line = {"line": "touch ran"}
for name in ("duly.command", "duly.when", "duly.hydrate"):
    app.send_task(name, [line])
    app.send_task("touch", ["linked"], link=signature(name, [line], immutable=True))
app.send_task("touch", ["last"])
print(*app.control.inspect(timeout=30, limit=1).registered().popitem()[1])
"""


def test_no_message_can_name_or_link_to_one_of_dulys_own_steps(site):
    site.write("small.py", APP)
    site.worker("-c1", app="small")
    assert site.python("-c", CLIENT).stdout.split() == ["touch"]
    until((site.root / "last").exists)
    assert site.runs() == [] and not (site.root / "ran").exists()


def test_a_second_app_is_refused_but_a_factory_may_make_the_same_one_again(site):
    site.write("small.py", APP)
    site.python("-c", "import small; small.make('proj')")
    said = site.python("-c", "import small; small.make('billing')", status=1).stderr
    assert "adopt() was called for the app 'proj'" in said


def test_a_caller_cannot_give_a_prompt_other_options(kit):
    kit.replace("duly.ask", lambda duly_prompt: str(duly_prompt.tools))
    run = kit.run(flow("asking", ask("Go.")), duly_prompt={"prompt": "x", "tools": ["exec"]})
    assert run.state == "succeeded" and "exec" not in run.output
