"""Utilities that every layer uses. This package imports no other package of Stockade."""
