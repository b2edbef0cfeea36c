"""The Flask example, on a real worker."""

import sys

from testbed import Process, RedisServer, Worker

WEB_PROCESS = """
from celery_redislock import was_skipped
from celery_redislock.testing import hold_lock
from examples.flask_reports.app import app, build_report, flask_app
from tests.support.stalls import patient_publishing

patient_publishing().start()

def request(number):
    return flask_app.test_client().post(f"/reports/{number}").json

first, second = request(7), request(7)
assert second == {"task_id": first["task_id"], "already_requested": True}
print("requested")
assert app.AsyncResult(first["task_id"]).get(timeout=90) == "7.txt"

marker = app.AsyncResult(request(7)["task_id"]).get(timeout=60)
assert (marker["reason"], marker["lock"]) == ("only_if", "report:eu:7"), marker

with flask_app.app_context(), hold_lock(build_report, 8) as holder:
    marker = app.send_task("reports.build", [8]).get(timeout=60)
    assert was_skipped(marker) and marker["holder"] == holder, marker

# As beat publishes: outside the app context, where the key function cannot work.
assert build_report.apply_async([9]).get(timeout=60) == "9.txt"
"""


def test_body_key_and_only_if_see_the_app_context(tmp_path):
    with RedisServer() as redis:
        env = {"REDIS_URL": redis.url, "REPORTS": str(tmp_path)}
        with Process([sys.executable, "-c", WEB_PROCESS], env=env) as web:
            web.wait_for_log("requested\n", timeout=90)
            with Worker("examples.flask_reports.app", env=env) as worker:
                assert web.wait(timeout=90) == 0, web.log + worker.log
    assert (tmp_path / "7.txt").read_text() == "Report 7 for eu\n"
    assert not (tmp_path / "8.txt").exists()
