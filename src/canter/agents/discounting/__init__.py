"""Variants of PPO that discount in other ways (Zhang, Laroche, van Seijen, Whiteson and Tachet des Combes 2022)."""
