"""Generic helpers that every layer shares."""
