from tests.messages.scene import new_scene, scene, setup  # noqa: F401
