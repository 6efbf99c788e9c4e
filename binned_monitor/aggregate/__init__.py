"""Mergeable accumulators: everything that the monitor keeps of the rows.

A group bin is the rows of one group (all rows, or a segment) in one time bucket or bin. An accumulator holds one
statistic for each of a list of group bins. Every accumulator type has `concatenate`, which appends such lists,
`regroup`, which sums group bins into new ones, and `serialize` and `deserialize` for the saved reference.
"""
