from tests.messages.scene import always_patient, new_scene, scene, setup  # noqa: F401
