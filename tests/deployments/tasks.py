from celery_redislock import current_lock, singleton_task
from tests.support import Journal, make_app

app = make_app(redislock_lease=20)
journal = Journal()


def work(label, step):
    journal.record("started", label=label, step=step, token=current_lock().token)
    journal.wait_at_gate(label)
    current_lock().check()
    journal.record("finished", label=label, step=step)
    return step


def declare(name, **options):
    def body(label, step=0):
        return work(label, step)

    return singleton_task(app=app, name=name, key="{label}", **options)(body)


auto = declare("auto")
skip = declare("skip", on_locked="skip")
retry = declare("retry", on_locked="retry", backoff=0.05)
wait = declare("wait", on_locked="wait", max_wait=60)
fail = declare("fail", on_locked="raise")
hourly = declare("hourly", once_per=3600)
late = declare("late", acks_late=True)

if not isinstance(app.conf.get("redislock_url"), list):
    queue = declare("queue", on_locked="queue")
    latest = declare("latest", on_locked="latest")
    join = declare("join", on_locked="join")
