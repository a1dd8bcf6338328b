"""Batch schedulers. Each has a `Queue` for its commands and a `Dialect` for its directives."""
