"""Helpers and fakes for the tests. Those at this level use only Stockade's public API and its CLI."""
