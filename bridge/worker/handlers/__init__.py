"""The handlers that `bridge.wire.operations` names, one module for each group of operations.

Each takes the request, its `PendingRequest` and the time. It gives the result, with a `Piece` if
the reply has data, or raises an error or one of the causes in `store.waits`.
"""
