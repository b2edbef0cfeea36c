from datetime import timedelta

from celery_redislock import singleton_task
from examples.django_shop.shop.models import Digest, Product


@singleton_task(name="shop.reindex", key="product:{sku}", on_locked="latest")
def reindex(sku: str) -> None:
    """Saves that come during a run lead to one more run."""
    product = Product.objects.get(sku=sku)
    Product.objects.filter(sku=sku).update(search_text=f"{sku} {product.cents / 100:.2f}")


@singleton_task(name="shop.send_digest", key="digest", once_per=timedelta(hours=1))
def send_digest() -> None:
    Digest.objects.create(products=Product.objects.count())
