"""The app of a tasks module, configured alike in the workers and in the test process."""

import os
import pickle

from celery import Celery

CONFIG_VARIABLE = "TEST_APP_CONFIG"


def config_env(config):
    return {CONFIG_VARIABLE: pickle.dumps(config).hex()}


def make_app(**defaults):
    """An app with Celery's defaults, then `defaults`, then the config that the test gave."""
    app = Celery("tests")
    given = os.environ.get(CONFIG_VARIABLE)
    config = {**defaults, **(pickle.loads(bytes.fromhex(given)) if given else {})}
    app.conf.update(broker_url="memory://", broker_connection_retry_on_startup=True)
    app.conf.update(config)
    return app
