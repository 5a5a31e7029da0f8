"""Choosing how a product is spread over workers: the cost model, and the search over SUMMA and 2.5D plans."""
