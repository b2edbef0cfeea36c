from celery_redislock import SingletonTask
from tests.support import make_app

app = make_app()


@app.task(name="hourly", base=SingletonTask, bind=True, key="{key}", once_per=3600)
def hourly(self, key, then=None):
    return self.replace(self.si(then)) if then else key
