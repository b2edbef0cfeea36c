from django.db import models


class Product(models.Model):
    sku = models.CharField(primary_key=True, max_length=40)
    cents = models.IntegerField()
    search_text = models.TextField(default="")


class Digest(models.Model):
    sent = models.DateTimeField(auto_now_add=True)
    products = models.IntegerField()
