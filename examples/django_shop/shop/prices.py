from django.db import transaction

from examples.django_shop.shop.models import Product
from examples.django_shop.shop.tasks import reindex


@transaction.atomic
def set_price(sku: str, cents: int) -> None:
    Product.objects.update_or_create(sku=sku, defaults={"cents": cents})
    reindex.delay_on_commit(sku)
