"""Tasks without locks, for testing the testbed."""

from tests.support import Journal, make_app

app = make_app(greeting="hello")
journal = Journal()


@app.task
def gated(label):
    journal.record("started", label=label)
    journal.wait_at_gate(label)
    return label


@app.task
def greet():
    journal.record("greeted", greeting=app.conf.greeting)
    return app.conf.greeting
