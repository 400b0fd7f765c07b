"""Prometheus' remote read protocol, which sends samples as the server stores them."""
