"""Finding imagery and reading what it says about itself."""

from chipmill.catalogs.find import find_products
from chipmill.catalogs.lookup import products_named
from chipmill.catalogs.opening import open_scene
from chipmill.catalogs.product import Product

__all__ = ["Product", "find_products", "open_scene", "products_named"]
