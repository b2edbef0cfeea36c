from contextlib import ExitStack

import pytest

from tests.faults.scene import scene_of


@pytest.fixture(scope="module")
def prefork_scene(start_module_celery):
    with scene_of(start_module_celery) as scene:
        yield scene


@pytest.fixture
def scene(prefork_scene):
    """A prefork worker that the module's tests share."""
    yield prefork_scene
    prefork_scene.proxy.heal()


@pytest.fixture
def new_scene(start_celery):
    """For a test that harms its worker. It takes the options of `start_celery`."""
    with ExitStack() as cleanup:
        yield lambda **options: cleanup.enter_context(scene_of(start_celery, **options))
