"""Views of the ledger: log lines, artifacts, events and the run record."""
