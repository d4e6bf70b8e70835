"""`python -m anyattn check`, and the formula and the rule by which the tests judge too."""
