"""The protocol's version and limits. `codegen` copies each constant here into C++."""

VERSION = 1

MAX_DIMENSIONS = 64
MAX_BUFFERS = 1024  # of one handle
MAX_DETAILS_BYTES = 1 << 20  # of a handle's owner and metadata, encoded
MAX_METADATA_DEPTH = 32
MAX_HEADER_BYTES = MAX_DETAILS_BYTES + (64 << 10)  # of a request
MAX_KEY_BYTES = 4096  # of a key in a cache, encoded
MAX_VERSIONS = 32  # under one key of a cache, counting its entry
MAX_SPANS = 1024  # in one request
MAX_DEPTH = 65_536  # of a channel
MAX_GROUPS = 64  # of a channel
MAX_TRIES = 255  # of one item
MAX_SENDERS = 65_536  # that a channel awaits
MAX_ERROR_CHARACTERS = 4096
MAX_TREE_DEPTH = 64
MAX_ANNOTATION_DEPTH = 128  # of annotations inside each other
TREE_ALIGNMENT = 64  # of each tensor and table in a tree
RECORD_ALIGNMENT = 16  # of each item in a chunk of records

# The worker copies a piece on its one thread, so larger ones would hold other clients up.
PIECE_BYTES = 4 << 20
# A client sends anything larger only once the worker has found room for it.
EAGER_BYTES = 64 << 10
# A client takes a TCP connection for dead after this much silence and then this many probes.
KEEP_ALIVE_IDLE_S = 15
KEEP_ALIVE_PROBES = 3
