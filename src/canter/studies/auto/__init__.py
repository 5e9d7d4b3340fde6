"""The algorithm `auto`: a race among candidate settings, whose winner becomes an ordinary run.

`portfolio.py` lists the candidates, `race.py` has the rules, `rounds.py` trains and judges, and `auto.py` goes through
them in order. The winner's files then move up into the folder itself, where it continues as any run would.
"""
