import os

REDIS_URL = os.environ["REDIS_URL"]

INSTALLED_APPS = ["django_celery_beat", "examples.django_shop.shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("SHOP_DATABASE", "shop.sqlite3"),
        "OPTIONS": {"timeout": 30, "transaction_mode": "IMMEDIATE"},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"

CELERY_BROKER_URL = REDIS_URL
CELERY_REDISLOCK_PREFIX = "shop"
CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
# Far too often, to show that once_per decides.
CELERY_BEAT_SCHEDULE = {"digest": {"task": "shop.send_digest", "schedule": 1}}
