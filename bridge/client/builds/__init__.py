"""Has one of many processes build a value, which all who would build the same then share.

Both `get_or_put` calls and `memoize` come to `reuse.get_or_build`, with a `Recipe` that says how
the value is made and a `Shelf` that says where its versions are kept.
"""
