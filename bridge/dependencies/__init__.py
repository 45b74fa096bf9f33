"""Works out what a build depends on, so that its value is reused only if it would be the same.

`snapshot` has what is known before a build: its code, libraries and values. `recording` sees what
it then reads, and `inputs` checks that again later. Nothing here knows of a worker.
"""
