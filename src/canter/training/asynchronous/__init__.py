"""Learns in a second thread while the environments step."""
