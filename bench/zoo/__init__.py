"""The whole models that models.py measures, and how it measures them."""
