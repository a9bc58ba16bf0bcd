"""All that runs on an execute node. Of the rest, it needs only `farm.protocol` and `farm.host`.

`agent` is the main loop. It passes frames between `connection` and `ledger`, which decides what may
start. `runner` stages that (`cache`, `sandbox`), runs it (`commands`, or `calls` and
`call_process`) as one of its `processes`, and hands what it leaves to `uploads`.
"""
