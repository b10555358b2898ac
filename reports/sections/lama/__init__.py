"""The tables of `probe lama`: Tables 1, 3 and 4, and the breakdowns by informativeness and exposure."""
