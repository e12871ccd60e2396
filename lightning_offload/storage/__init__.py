"""The homes (host arena, disk files) and the movers between them."""
