"""A comparison of the methods on real text: `python -m jaxdist.demo`."""
