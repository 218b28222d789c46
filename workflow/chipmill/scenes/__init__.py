"""Finding imagery and reading what it says about itself."""

from chipmill.scenes.find import find_products
from chipmill.scenes.lookup import products_named
from chipmill.scenes.opening import open_scene
from chipmill.scenes.product import Product

__all__ = ["Product", "find_products", "open_scene", "products_named"]
