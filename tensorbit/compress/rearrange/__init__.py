"""Make a block easier to prune, by two changes that leave what it computes as it was.

`sites` finds where they apply. `value_heads` mixes each value head, and `neurons` reorders the MLP's neurons.
`block` gathers their statistics, and checks the result. No other file of the package is used from outside.
"""
