"""Figures and offline HTML pages. `page` and `figures` give every report the same look."""
