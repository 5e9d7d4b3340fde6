"""Building environments, turning their spaces into arrays and back, and stepping them. Never imports torch."""
