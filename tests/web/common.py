NAMES = ("<img src=x onerror=alert(1)>", "=1+1", "train")
"""They look like markup, a formula and a split."""
