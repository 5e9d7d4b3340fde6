"""Reads a folder of runs into tables, a verdict, figures and a page. It needs no PyTorch."""
