"""The key function, `only_if` and the body all run inside the app context."""

from pathlib import Path

from flask import current_app

from celery_redislock import singleton_task


def lock_name(number: int) -> str:
    return f"report:{current_app.config['SITE']}:{number}"


def report_path(number: int) -> Path:
    return Path(current_app.config["REPORTS"], f"{number}.txt")


def is_missing(number: int) -> bool:
    return not report_path(number).exists()


@singleton_task(name="reports.build", key=lock_name, only_if=is_missing)
def build_report(number: int) -> str:
    path = report_path(number)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"Report {number} for {current_app.config['SITE']}\n")
    return path.name
