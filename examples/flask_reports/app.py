"""Flask's own recipe for Celery: locks add nothing to it."""

import os
from typing import Any

from celery import Celery, Task
from flask import Flask

from examples.flask_reports.tasks import build_report

flask_app = Flask(__name__)
flask_app.config.update(SITE="eu", REPORTS=os.environ.get("REPORTS", "reports"))


class FlaskTask(Task):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with flask_app.app_context():
            return self.run(*args, **kwargs)


REDIS_URL = os.environ["REDIS_URL"]
app = Celery("flask_reports", task_cls=FlaskTask, broker=REDIS_URL, backend=REDIS_URL)
app.set_default()


@flask_app.post("/reports/<int:number>")
def request_report(number: int) -> dict[str, Any]:
    result = build_report.delay(number)
    return {"task_id": result.id, "already_requested": result.deduplicated}
